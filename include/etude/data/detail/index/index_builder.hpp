// Reads a corpus's files, on several threads, into an index.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/ordered_jobs.hpp"
#include "etude/data/detail/forms/shard_parts.hpp"

namespace etude::detail {

/// This thread reads the manifests and writes the parts in order. The workers parse lines, list shards, and measure.
class IndexBuilder {
 public:
  IndexBuilder(const std::filesystem::path& corpus, CorpusFiles found, const CorpusOptions& options,
               const std::filesystem::path& index)
      : options_(options),
        files_(std::move(found.files)),
        task_(options.on_progress, "indexing " + corpus.filename().string()),
        writer_(index, corpus,
                {.stamps = std::move(found.stamps), .has_measured_any_format = options.seconds_of != nullptr}),
        jobs_(options.num_workers, [this](EncodedPart part) { write(std::move(part)); }) {}

  void build() {
    const IndexSink sink = sink_to([this](Utterance utterance) { add_plain(std::move(utterance)); });
    const ManifestOptions reading{.require_target = options_.require_target};
    ManifestBuilder manifest(reading, &sink);
    LhotseReader cuts(manifest);
    // One reader takes all of Shar's shards, since a supervision may be in the cuts of several.
    const IndexSink shar_sink =
        sink_to([this](Utterance utterance) { shar_.utterances.push_back(std::move(utterance)); });
    const ManifestOptions any_cut{.require_target = false};
    ManifestBuilder shar_manifest(any_cut, &shar_sink);
    LhotseReader shar_cuts(shar_manifest);
    for (; current_ < files_.size(); ++current_) {
      const CorpusFile& file = files_[current_];
      within_ = 0;
      if (file.form == CorpusForm::manifest) {
        read_one(file.path, manifest, cuts, /*may_add=*/true);
        submit_plain();
      } else if (file.form == CorpusForm::tar) {
        jobs_.submit([this, &file] { return tar_part(file.path, options_); });
      } else if (file.form == CorpusForm::shar) {
        add_shar(file.path, shar_cuts);
      } else {
        add_nemo(file);
      }
    }
    cuts.reject_unused_supervisions();
    shar_cuts.reject_unused_supervisions();
    jobs_.finish();
    writer_.finish();
  }

 private:
  /// A plain manifest is cut into parts of this many utterances. Changing it changes the index's checksum of the
  /// content.
  static constexpr std::size_t kPartSize = 2048;

  IndexSink sink_to(std::function<void(Utterance)> add) {
    return {.options = &options_,
            .add = std::move(add),
            .reject = [this](const Reject& reject) { writer_.reject(reject); },
            .watch = [this](const std::filesystem::path& path) { writer_.watch(path); },
            .on_progress =
                [this](const LineReader&, double share) {
                  within_ = share;
                  report();
                }};
  }

  void report() {
    task_.update(writer_.size(),
                 std::min(1.0, (static_cast<double>(current_) + within_) / static_cast<double>(files_.size())));
  }

  void write(EncodedPart part) {
    writer_.add(std::move(part));
    report();
  }

  void add_plain(Utterance utterance) {
    if (utterance.bytes == kInSharShard) {
      throw InputError(utterance.where() +
                       ": the cut's data is in a shard of Lhotse's Shar: name the folder that has " +
                       "the files cuts.*.jsonl.gz, with their tar files");
    }
    plain_.push_back(std::move(utterance));
    if (plain_.size() == kPartSize) {
      submit_plain();
    }
  }

  void submit_plain() {
    jobs_.submit([this, utterances = std::exchange(plain_, {})]() mutable {
      PartEncoder part(options_, /*is_shard=*/false);
      for (Utterance& utterance : utterances) {
        part.add(std::move(utterance));
      }
      return part.finish();
    });
  }

  void add_shar(const std::filesystem::path& path, LhotseReader& cuts) {
    for (const std::filesystem::path& one : {path, shar_tar_of(path, "recording"), shar_tar_of(path, "features")}) {
      writer_.watch(one);
    }
    shar_ = {path};
    try {
      if (std::error_code code; std::filesystem::exists(path, code) || code) {
        LineReader reader(path);
        JsonRows(reader, [&](JsonRow row) {
          shar_.ids.push_back(JsonRow(row).text("id"));
          cuts.add(row);
        }).read_lines(options_.num_workers);
      }
      shar_.fault = shar_.ids.empty() ? "it is missing or empty; copy the shard again" : "";
    } catch (const Damaged& error) {
      shar_.fault = error.what();
    }
    jobs_.submit([this, own = std::exchange(shar_, {})]() mutable { return shar_part(std::move(own), options_); });
  }

  /// The manifest's rows may be in any order, so they are all read first, and kept in their compact form.
  void add_nemo(const CorpusFile& file) {
    std::map<std::int64_t, EncodedPart> rows;
    for (const std::int64_t id : file.shard_ids) {
      rows[id];
    }
    if (file.shard_ids.empty() && file.path.filename() == kNemoManifest) {  // which should have rows for every shard
      writer_.watch(file.tar_folder);
      for (const std::string& name : shard_names_in(file.tar_folder)) {
        if (const std::int64_t id = nemo_shard_id(name); id >= 0) {
          rows[id];
        }
      }
    }
    std::int64_t id = 0;
    const IndexSink sink = sink_to([&](const Utterance& utterance) { rows[id].add(utterance); });
    const ManifestOptions any_row{.require_target = false};
    ManifestBuilder manifest(any_row, &sink);
    LhotseReader cuts(manifest);
    LineReader reader(file.path, sink.on_progress);
    JsonRows(reader, [&](JsonRow row) {
      if (!row.has("shard_id")) {
        row.fail(R"(no "shard_id" field, which a tarred set's rows have: add it)");
      }
      id = row.count("shard_id");
      if (file.shard_ids.empty() || file.shard_ids.contains(id)) {
        add_row(std::move(row), manifest, cuts);
      }
    }).read_lines(options_.num_workers);
    double submitted = 0;
    for (auto& [number, own] : rows) {
      const std::filesystem::path tar = file.tar_folder / concat("audio_", number, ".tar");
      writer_.watch(tar);
      within_ = submitted++ / static_cast<double>(rows.size());
      jobs_.submit(
          [this, &file, tar, own = std::move(own)] { return nemo_part(tar, file.path, own.utterances(), options_); });
    }
  }

  const CorpusOptions& options_;
  std::vector<CorpusFile> files_;
  std::size_t current_ = 0;
  double within_ = 0;  // how much of the current file has been read
  std::vector<Utterance> plain_;
  SharCuts shar_;
  ProgressTask task_;
  IndexWriter writer_;
  OrderedJobs<EncodedPart> jobs_;  // last, so that its threads end first
};

}  // namespace etude::detail
