// Collects the utterances of any form of manifest, and checks what all forms have in common.
#pragma once

#include <cmath>
#include <functional>
#include <unordered_set>

#include "etude/core/task_progress.hpp"
#include "etude/data/corpus_options.hpp"
#include "etude/data/manifest.hpp"
#include "etude/formats/audio_header.hpp"
#include "etude/formats/text_file.hpp"

namespace etude {

/// The options of read_manifest.
struct ManifestOptions {
  /// Off, an utterance may lack a transcript, as for decoding.
  bool require_target = true;
  /// Gives a recording's length where the manifest does not. With none, `source_len` is then 0.
  std::function<double(const std::filesystem::path&)> seconds_of = audio_seconds;
  /// Up to this many recordings whose length cannot be read are rejected, instead of being an error.
  std::int64_t max_unreadable = 0;
  /// Off, a source may be a URL, a command or a place in an archive, for the caller to deal with.
  bool require_files = true;
  /// Of a list of manifests, read only part number `slice`, from 0, of `num_slices`.
  std::int64_t slice = 0;
  /// How many parts the list is split into.
  std::int64_t num_slices = 1;
  /// Is told how far the reading has come.
  ProgressCallback on_progress{};
};

namespace detail {

/// Whole frames of 10 ms. The small margin undoes the rounding of a decimal such as 0.29.
std::int64_t frames_in(double seconds);

/// A transcript's length as FunASR counts it: its words, or its characters if it has no spaces.
std::int64_t count_tokens(std::string_view text);

/// A number of seconds or frames that a manifest may hold: at most 30 years.
inline bool is_length(double number) { return number >= 0 && number <= 1e11; }

/// Refuses, in `read_manifest`, what a Corpus reads.
class NeedsIndex : public InputError {
 public:
  explicit NeedsIndex(const std::string& what)
      : InputError(what + ", which read_manifest does not read: open it as an etude::Corpus") {}
};

/// Where the utterances go when an index is made. Lengths and keys are then left for its builder to see to.
struct IndexSink {
  const CorpusOptions* options;
  std::function<void(Utterance)> add;
  std::function<void(Reject)> reject;
  /// Is told of each file, there or not, that the result depends on.
  std::function<void(const std::filesystem::path&)> watch = [](const std::filesystem::path&) {};
  LineReader::OnProgress on_progress{};
};

class ManifestBuilder {
 public:
  explicit ManifestBuilder(const ManifestOptions& options, const IndexSink* index = nullptr)
      : options_(options), index_(index) {}
  ManifestBuilder(const ManifestBuilder&) = delete;
  ManifestBuilder& operator=(const ManifestBuilder&) = delete;

  const ManifestOptions& options() const { return options_; }
  /// Null unless an index is being made.
  const IndexSink* index() const { return index_; }
  std::size_t size() const { return size_; }
  void reject(Reject reject);
  /// For the readers of its files.
  LineReader::OnProgress on_progress();

  /// `where` is the place of the source, which may be in another file than the utterance.
  void check_source(const std::string& source, const std::function<std::string()>& where) const;
  void add(Utterance utterance);
  Manifest finish();

 private:
  void tell_apart(std::size_t other);
  void measure();

  /// Hashes and compares places in the list by their keys, which are then not stored twice.
  struct ByKey {
    const Manifest* manifest;
    std::size_t operator()(std::size_t place) const { return std::hash<std::string>()((*manifest)[place].key); }
    bool operator()(std::size_t a, std::size_t b) const { return (*manifest)[a].key == (*manifest)[b].key; }
  };

  const ManifestOptions& options_;
  const IndexSink* index_;
  std::optional<ProgressTask> reading_;
  std::size_t size_ = 0;
  Manifest manifest_;
  std::unordered_set<std::size_t, ByKey, ByKey> places_{0, ByKey{&manifest_}, ByKey{&manifest_}};
};

}  // namespace detail
}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/manifest_builder_impl.hpp"
#endif
