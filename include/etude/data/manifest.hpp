// A list of utterances, and an account of those that were left out of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/report.hpp"
#include "etude/core/state.hpp"

namespace etude {

namespace detail {
class ParquetReader;
}  // namespace detail

/// What an utterance's `source` holds. Only a Corpus gives features.
enum class SourceKind : std::uint8_t {
  audio,         ///< a recording, for `read_audio`
  features,      ///< a matrix of Kaldi's or NumPy's, for `read_features`
  raw_features,  ///< `num_frames` rows of fp32 values without a header, also for `read_features`
};

/// The version of the rules by which manifests, shards and recordings are read. A stored run keeps its version. Version
/// 1 has a sharper resampling filter, averages all channels, leaves Lhotse's scale, and keeps repeats and `_skipme`
/// rows.
inline constexpr std::uint8_t kReaderVersion = 2;

/// One recording and its transcript, under FunASR's field names.
struct Utterance {
  /// The utterance's name in reports.
  std::string key{};
  /// The path of the audio.
  std::string source{};
  /// The transcript.
  std::string target{};
  /// In frames of 10 ms; 0 where the manifest does not say.
  std::int64_t source_len = 0;
  /// In tokens; where the manifest does not say, in words, or in characters for a text without spaces.
  std::int64_t target_len = 0;
  /// False where the manifest gives no transcript, as opposed to an empty one.
  bool has_target = true;
  /// The manifest, or the shard, that the utterance came from.
  std::shared_ptr<const std::string> file{};
  /// Its line there, or its number in the shard, from 1.
  std::int64_t line = 0;
  /// For a part of a recording: where it starts, in seconds.
  double start = 0;
  /// How long that part is, in seconds. With no duration it goes to the end.
  std::optional<double> duration{};
  /// The recording's one channel to use, from 0.
  std::optional<int> channel{};
  /// The manifest's other fields, as the text of a JSON object, which takes less memory; empty if it has none.
  std::string extra_text{};
  /// False where the manifest gives no key, so that `key` was made from the audio's path.
  bool has_key = true;
  /// Whether a relative `source` is looked for beside the manifest first, as NeMo does.
  bool beside_manifest_first = false;
  /// Whether `duration` usually is the whole recording's, and so may have been rounded either way, as in NeMo's rows
  /// without an offset.
  bool rounded_duration = false;
  /// Whether `source` holds audio or features.
  SourceKind kind = SourceKind::audio;
  /// In a mixture, the place of its corpus among those of the CorpusSampler.
  std::uint32_t corpus = 0;
  /// If `source` is a shard or an archive: the first of the utterance's bytes in it, and how many there are.
  std::uint64_t offset = 0;
  /// 0 if the utterance has the whole file.
  std::uint64_t bytes = 0;
  /// For a part of a matrix of features: the first row.
  std::uint32_t first_frame = 0;
  /// The number of those rows; 0 for the whole matrix.
  std::uint32_t num_frames = 0;
  /// Whether the stored features are log filterbanks of samples in [-1, 1], as Lhotse's are. Kaldi's samples are 32,768
  /// times as large.
  bool unit_scale = false;
  /// The rules by which the utterance was read, and by which its recording or its features will be.
  std::uint8_t reader_version = kReaderVersion;
  /// For a recording in memory: the bytes that its file would have. `source` is then only its name in messages.
  std::shared_ptr<const std::string> recording{};
  /// Whether the recording is compressed in a Parquet file. `offset` is then its row, from 0.
  bool is_packed = false;
  /// What unpacks such a recording: its corpus's `CorpusOptions::parquet`.
  std::shared_ptr<const detail::ParquetReader> parquet{};

  /// The manifest's other fields.
  nlohmann::json extras() const;

  /// A relative `source` is looked for in the working folder and beside the manifest, in its toolkit's order. Throws
  /// InputError if the two places have different files, unless `beside_manifest_first` is set.
  std::filesystem::path audio_path() const;

  /// For etude's readers: whether the utterance is nearly all of a small member of an archive, and so is best read in
  /// one call.
  bool is_read_whole(detail::Internal /*unused*/) const;

  /// "train.jsonl:12", or the key, to start a message with.
  std::string where() const { return file ? detail::concat(*file, ":", line) : "utterance '" + key + "'"; }
};

/// The lengths to keep, limits included.
struct LengthLimits {
  /// The fewest frames of 10 ms.
  std::int64_t min_source_length = 0;
  /// The most frames.
  std::int64_t max_source_length = std::numeric_limits<std::int64_t>::max();
  /// The fewest tokens.
  std::int64_t min_target_length = 0;
  /// The most tokens.
  std::int64_t max_target_length = std::numeric_limits<std::int64_t>::max();
  /// The most that source and target may add up to.
  std::int64_t max_token_length = std::numeric_limits<std::int64_t>::max();

  /// For etude's filters: each reason for leaving an utterance out, with a test of `source_len` and `target_len`.
  std::vector<std::pair<std::string, std::function<bool(std::int64_t, std::int64_t)>>> tests(
      detail::Internal /*unused*/) const;
};

/// A data set. Its rejects travel through the sampler and the loader to the trainer, which reports them.
struct Manifest {
  /// The utterances that are kept, in the manifest's order.
  std::vector<Utterance> utterances{};
  /// The utterances that were left out.
  std::vector<Reject> rejects{};

  /// The number of utterances that are kept.
  std::size_t size() const { return utterances.size(); }
  /// One utterance. The place is not checked.
  const Utterance& operator[](std::size_t index) const { return utterances[index]; }

  /// Leaves out each utterance for which `unfit` is true, and records `reason`.
  template <class Predicate>
  void reject_if(const std::string& reason, const Predicate& unfit) {
    std::erase_if(utterances, [&](const Utterance& utterance) {
      const bool out = unfit(utterance);
      if (out) {
        rejects.push_back({.key = utterance.key, .reason = reason});
      }
      return out;
    });
  }

  /// Leaves out the utterances that are outside the limits.
  void limit_lengths(const LengthLimits& limits);
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/manifest_impl.hpp"
#endif
