// etude-asr's commands. Each returns the exit status, or throws.
#pragma once

#include <cstddef>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "asr/own/beam_search.hpp"
#include "etude/data/corpus_options.hpp"

namespace asr {

inline constexpr int kFailed = 1;
inline constexpr int kBadInput = 2;
/// sysexits' EX_TEMPFAIL: the run was saved, and wants to be started again.
inline constexpr int kPreempted = 75;

/// A path that is not UTF-8 has its bad bytes replaced.
inline std::string json_line(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace) + "\n";
}

/// Writes train.jsonl, dev.jsonl and test.jsonl for a copy of AN4.
int prepare_an4(const std::filesystem::path& source, const std::filesystem::path& out);

struct TrainArguments {
  std::filesystem::path config{};
  std::vector<std::string> overrides{};
  int nproc = 1;
  bool dry_run = false;
  /// This program's own command line, for starting the ranks.
  std::vector<std::string> command{};
};
int train(const TrainArguments& arguments);

struct DecodeArguments {
  std::filesystem::path model_dir{};
  std::filesystem::path weights{};
  std::vector<std::string> inputs{};
  bool json = false;
  std::size_t show = std::numeric_limits<std::size_t>::max();
  /// The .pt2 file, in place of the file that the folder's config names.
  std::filesystem::path exported_model{};
  SearchOptions search{};
  /// For inputs that need an index.
  etude::CorpusOptions corpus{};
  /// These are as in etude::RecognizerOptions. The run's config says how to score, unless the last is set.
  std::optional<std::int64_t> beam_size{};
  std::optional<double> ctc_weight{};
  std::string language{};
  std::optional<double> window_seconds{};
  std::optional<bool> ignore_case_and_punctuation{};
};
int decode(const DecodeArguments& arguments);

struct SampleTranscript {
  std::string key;
  std::string reference;
  std::string hypothesis;
};
/// Decodes so many utterances of a corpus, evenly spaced, with a run's recommended weights.
std::vector<SampleTranscript> sample_transcripts(const std::filesystem::path& model_dir, const std::string& corpus,
                                                 std::size_t count);

struct ConvertArguments {
  std::filesystem::path model_dir{};
  std::filesystem::path weights{};
  std::filesystem::path exported_model{};
  /// The files that the run started from, in place of those that its checkpoint names.
  std::vector<std::filesystem::path> init_params{};
  /// The served files. Without any, the output is a ggml file.
  std::vector<std::filesystem::path> into{};
  std::filesystem::path output{};
};
/// Writes a run's weights into the files of another runtime.
int convert(const ConvertArguments& arguments);

struct IndexArguments {
  std::vector<std::string> corpora{};
  etude::CorpusOptions options{};
};
/// Makes each corpus's index, and lists what is unreadable.
int index(const IndexArguments& arguments);

/// Writes one HTML page on the runs in these folders.
int report(const std::vector<std::string>& dirs, const std::filesystem::path& output);

/// Lists and verifies the checkpoints of a run.
int inspect(const std::filesystem::path& dir, bool json);

}  // namespace asr
