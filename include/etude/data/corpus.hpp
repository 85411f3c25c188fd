// A corpus of any size and form, behind an index on the disk or in memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "etude/data/corpus_options.hpp"

namespace etude {

namespace detail {
class CheckedCorpora;
class IndexFile;
class Mixture;
class RecordingChecker;
class UtteranceFilter;
struct MixtureMember;
struct ReleasedFilter;
}  // namespace detail

/// The utterances of manifests, shards or stored features. The lengths are mapped into memory, so a machine's ranks
/// share them, and the rest of an utterance is read on demand. Copies share the index. Each rank opens its own Corpus,
/// and none of the calls is collective.
class Corpus {
 public:
  /// Opens the index, and makes it first if there is none or the corpus has changed. `path` is what `read_manifest`
  /// takes, a tar shard, a folder or a list of shards, NeMo's tarred set, Lhotse's Shar, a `feats.scp`, or Parquet
  /// files, and may have brace patterns. A Parquet file's name may have `*`. Throws InputError for what is malformed,
  /// and Error if the storage fails.
  explicit Corpus(const std::filesystem::path& path, CorpusOptions options = {});

  /// A manifest's utterances, behind an index that lives in memory. Messages call the corpus by `path`.
  explicit Corpus(const Manifest& manifest, std::filesystem::path path = "the manifest");

  /// The path that the corpus was opened with.
  const std::filesystem::path& path() const { return path_; }
  /// The index's file; empty if the index is in memory.
  const std::filesystem::path& index_path() const;

  /// The number of utterances in the index. Utterances that a filter has left out keep their places.
  std::size_t size() const { return left_out_.size(); }
  /// Reads one utterance from the index. Any thread may call it. Throws InputError for a place past the end.
  Utterance operator[](std::size_t index) const;
  /// The hours of speech that no filter has left out.
  double hours() const;

  /// Calls `visit` with each utterance that is not left out, in order, or with `at_most` that are evenly spaced. Throws
  /// InputError if the index is damaged.
  void for_each(const std::function<void(const Utterance&)>& visit,
                std::size_t at_most = std::numeric_limits<std::size_t>::max()) const;

  /// Leaves out the utterances that are outside the limits. Only the lengths are read.
  void limit_lengths(const LengthLimits& limits);
  /// Leaves out each utterance for which `unfit(source_len, target_len)` is true, and records `reason`.
  void reject_by_length(const std::string& reason, const std::function<bool(std::int64_t, std::int64_t)>& unfit);
  /// Filters by any field. Every utterance is read, and `unfit` runs on several threads at once. With a
  /// `cache_name`, which must change whenever `unfit` does, the result is kept as by `cached`. Throws InputError if the
  /// index is damaged.
  void reject_if(const std::string& reason, const std::function<bool(const Utterance&)>& unfit,
                 const std::string& cache_name = "");

  /// The utterances that the manifests and the filters have left out.
  const std::vector<Reject>& rejects() const { return rejects_; }
  /// The shards and utterances that could not be indexed, each with the cause.
  const std::vector<Reject>& unreadable() const;

  /// A text that follows from the whole corpus, such as its alphabet. The text is kept beside an index file under
  /// `name`, so `make` runs once for all ranks and runs, until the corpus changes.
  std::string cached(const std::string& name, const std::function<std::string()>& make) const;

 private:
  friend class detail::CheckedCorpora;
  friend class detail::Mixture;
  friend struct detail::MixtureMember;
  friend class detail::RecordingChecker;
  friend struct detail::ReleasedFilter;
  friend class detail::UtteranceFilter;

  static constexpr double kFramesPerHour = 360000;

  /// Points to one number for each utterance.
  using Column = std::shared_ptr<std::uint32_t>;

  /// In `extents_`, this is added to the frames of stored features.
  static constexpr std::uint32_t kStoredFrames = 1U << 31U;

  /// Calls `visit` with every utterance and its place, on several threads.
  void visit_all(const std::string& task, const std::function<void(std::size_t, const Utterance&)>& visit) const;
  /// Calls `measure` with every utterance, on several threads. With a `cache_name`, the result is kept as by `cached`.
  Column column(const std::string& task, const std::function<std::uint32_t(const Utterance&)>& measure,
                const std::string& cache_name) const;
  /// `cached`, without a copy: the text's first byte and its size. A kept text that fails `is_current` is made again.
  std::pair<std::shared_ptr<char>, std::size_t> mapped(
      const std::string& name, const std::function<std::string()>& make,
      const std::function<bool(const std::shared_ptr<char>&)>& is_current = {}) const;
  void leave_out(const std::string& reason, const std::function<bool(std::size_t)>& unfit);
  /// `reason_for` gives a place's reason, or null to keep the utterance.
  void leave_out(const std::function<const std::string*(std::size_t)>& reason_for);

  /// Follows from the size and the time of an utterance's own file. It is 0 for a member of a shard or an archive,
  /// which the index watches, and for a recording in memory; and kNoFile for a file that is not there.
  static std::uint32_t file_stamp(const Utterance& utterance);
  static constexpr std::uint32_t kNoFile = 1;
  /// Throws InputError if the utterance's shard or archive has been rewritten since it was indexed.
  void require_unchanged(const Utterance& utterance) const;
  /// A checksum of the keys, the stated lengths and the transcripts.
  const std::string& content() const;

  std::int64_t source_len(std::size_t index) const;
  std::int64_t target_len(std::size_t index) const;
  Utterance with_lengths(std::size_t index, Utterance utterance) const;

  std::filesystem::path path_;
  CorpusOptions options_;
  std::shared_ptr<const detail::IndexFile> index_;
  std::vector<bool> left_out_;
  std::vector<Reject> rejects_;
  // What a SpeechDataset has measured. These lengths take the place of the index's.
  Column source_lens_;
  Column target_lens_;
  /// A recording's samples at the front end's rate, or kStoredFrames plus the front end's frames.
  Column extents_;
  /// Each `file_stamp`, from before the file was measured.
  Column stamps_;
  double frames_per_hour_ = kFramesPerHour;
  /// Utterances whose recordings were found unreadable, by place. They stay in the order, and the loader drops them.
  std::map<std::size_t, Reject> faults_;
};

/// A corpus of a mixture.
struct WeightedCorpus {
  /// The corpus, with its filters applied.
  Corpus corpus;
  /// The corpus's name in batches and reports; by default, its file's name.
  std::string name{};
  /// Its share of the hours, in proportion to the others' weights. Give a weight to all corpora or to none.
  std::optional<double> weight{};
};

/// Whether `path` needs an index on the disk: it has shards, features or a brace pattern, which `read_manifest` does
/// not read, or its manifests take more than `manifest_mb`. A gzipped manifest counts ten times. Throws InputError as
/// Corpus does.
bool needs_index(const std::filesystem::path& path, double manifest_mb = std::numeric_limits<double>::infinity());

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/corpus_impl.hpp"
#endif
