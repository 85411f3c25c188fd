// A corpus of any size, behind an index on the disk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "etude/data/corpus_options.hpp"

namespace etude {

namespace detail {
class IndexFile;
struct CorpusAccess;
}  // namespace detail

/// The utterances of manifests, shards or stored features. The lengths are mapped into memory, so a machine's ranks
/// share them, and the rest of an utterance is read when it is asked for. Copies share the index. Each rank opens its
/// own, and none of the calls is collective.
class Corpus {
 public:
  /// Opens the index, and makes it first if there is none or the corpus has changed. `path` is what `read_manifest`
  /// takes, a tar shard, a folder or a list of shards, NeMo's tarred set, Lhotse's Shar, or a `feats.scp`, and may have
  /// brace patterns. Throws InputError for what is malformed, and Error if the storage fails.
  explicit Corpus(const std::filesystem::path& path, CorpusOptions options = {});

  /// The path that it was opened with.
  const std::filesystem::path& path() const { return path_; }
  /// The index's file.
  const std::filesystem::path& index_path() const;

  /// The number of utterances in the index. Those that a filter has left out keep their places.
  std::size_t size() const { return left_out_.size(); }
  /// Reads one utterance from the index. Any thread may call it. Throws InputError for a place past the end.
  Utterance operator[](std::size_t index) const;
  /// The hours of speech that no filter has left out.
  double hours() const;

  /// Calls `visit` with each utterance that is not left out, in order, or with `at_most` that are evenly spaced. Throws
  /// InputError if the index is damaged.
  void for_each(const std::function<void(const Utterance&)>& visit,
                std::size_t at_most = std::numeric_limits<std::size_t>::max()) const;

  /// Leaves out what is outside the limits. It reads only the lengths.
  void limit_lengths(const LengthLimits& limits);
  /// Leaves out each utterance for which `unfit(source_len, target_len)` is true, and records `reason`.
  void reject_by_length(const std::string& reason, const std::function<bool(std::int64_t, std::int64_t)>& unfit);
  /// The same by any field. It reads every utterance, and calls `unfit` on several threads at once. With a
  /// `cache_name`, which must change whenever `unfit` does, the result is kept as by `cached`. Throws InputError if the
  /// index is damaged.
  void reject_if(const std::string& reason, const std::function<bool(const Utterance&)>& unfit,
                 const std::string& cache_name = "");

  /// What the manifests and the filters have left out.
  const std::vector<Reject>& rejects() const { return rejects_; }
  /// The shards and utterances that could not be indexed, each with the cause.
  const std::vector<Reject>& unreadable() const;

  /// A text that follows from the whole corpus, such as its alphabet. It is kept beside the index under `name`, so
  /// `make` runs once for all ranks and runs, until the corpus changes.
  std::string cached(const std::string& name, const std::function<std::string()>& make) const;

 private:
  friend struct detail::CorpusAccess;

  void leave_out(const std::string& reason, const std::function<bool(std::size_t)>& unfit);

  std::filesystem::path path_;
  CorpusOptions options_;
  std::shared_ptr<const detail::IndexFile> index_;
  std::vector<bool> left_out_;
  std::vector<Reject> rejects_;
};

/// Whether `path` needs a Corpus: it has shards, features or a brace pattern, which `read_manifest` does not read, or
/// its manifests take more than `manifest_mb`. A gzipped one counts ten times. Throws InputError as Corpus does.
bool needs_index(const std::filesystem::path& path, double manifest_mb = std::numeric_limits<double>::infinity());

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/corpus_impl.hpp"
#endif
