// Collects an index's parts from the forms, which read the corpus's files.
#pragma once

#include <memory>

#include "etude/data/detail/index/index_writer.hpp"
#include "etude/data/detail/index/part_encoder.hpp"
#include "etude/formats/detail/media_decoder.hpp"

namespace etude::detail {

/// What reads the rows of any manifest into a sink.
struct RowReader {
  RowReader(IndexSink target, bool require_target)
      : sink(std::move(target)),
        options{.require_target = require_target,
                .reader_version = sink.options->reader_version,
                .text_columns = sink.options->text_columns} {}

  IndexSink sink;
  ManifestOptions options;
  ManifestBuilder manifest{options, &sink};
  LhotseReader cuts{manifest};
};

/// The calling thread reads the manifests, and writes the parts in order. The workers list shards, and measure.
class IndexBuilder {
 public:
  IndexBuilder(const std::filesystem::path& corpus, std::size_t files, Stamps stamps, const CorpusOptions& options,
               const std::filesystem::path& index)
      : options_(options),
        files_(files),
        task_(options.on_progress, "indexing " + corpus.filename().string()),
        writer_(index, corpus,
                {.stamps = std::move(stamps),
                 .has_measured_any_format = options.seconds_of != nullptr,
                 .has_used_ffmpeg = options.reader_version > 1 && open_media.load() != nullptr},
                options),
        pool_(options.num_workers) {}

  const CorpusOptions& options() const { return options_; }

  /// Makes the index depend on a file, whether or not the file is there.
  void watch(const std::filesystem::path& path) { writer_.watch(path); }

  const Stamps& stamps() const { return writer_.stamps(); }

  std::unique_ptr<RowReader> row_reader(std::function<void(Utterance)> add, bool require_target = false) {
    return std::make_unique<RowReader>(
        IndexSink{.options = &options_,
                  .add = std::move(add),
                  .reject = [this](const Reject& reject) { writer_.reject(reject); },
                  .watch = [this](const std::filesystem::path& path) { watch(path); },
                  .on_progress = [this](const LineReader&, double share) { report(share); },
                  .watch_separate = [this](const std::filesystem::path& path) { writer_.watch_separate(path); }},
        require_target);
  }

  /// `make` runs on a worker.
  void submit(std::function<EncodedPart()> make) { pool_.submit(std::move(make), write_); }

  /// `share` is how much of the current file has been read.
  void report(double share) {
    within_ = share;
    task_.update(writer_.size(), std::min(1.0, (static_cast<double>(done_) + share) / static_cast<double>(files_)));
  }

  void next_file() {
    ++done_;
    within_ = 0;
  }

  void finish() {
    pool_.drain(write_);
    writer_.finish();
  }

 private:
  const CorpusOptions& options_;
  std::size_t files_;
  std::size_t done_ = 0;
  double within_ = 0;
  ProgressTask task_;
  IndexWriter writer_;
  std::function<void(EncodedPart)> write_ = [this](EncodedPart part) {
    writer_.add(std::move(part));
    report(within_);
  };
  OrderedPool<EncodedPart> pool_;  // last, so that its threads end first
};

}  // namespace etude::detail
