// Writes an index, a part at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/detail/index/index_file.hpp"
#include "etude/data/detail/index/reject_list.hpp"
#include "etude/data/detail/index/repeat_finder.hpp"
#include "etude/formats/files.hpp"

namespace etude::detail {

class IndexWriter {
 public:
  static constexpr std::size_t kMaxUnreadable = 100000;
  static constexpr std::size_t kMaxUtterances = 4000000000;

  /// `corpus` is for messages.
  IndexWriter(const std::filesystem::path& path, std::string corpus, IndexSummary summary, const CorpusOptions& options)
      : path_(path),
        version_(options.reader_version),
        file_(std::in_place, path, O_WRONLY | O_CREAT | O_EXCL),
        corpus_(std::move(corpus)),
        summary_(std::move(summary)),
        repeats_(options.parquet) {}

  std::int64_t size() const { return std::ssize(table_); }
  void watch(const std::filesystem::path& path) { summary_.stamps.watch(path); }
  void watch_separate(const std::filesystem::path& path) { separate_stamps_.watch(path); }
  const Stamps& stamps() const { return summary_.stamps; }
  void reject(const Reject& reject) {
    rejects_.add(reject.reason, [&] { return reject.key; });
  }

  void add(EncodedPart encoded) {
    std::ranges::move(encoded.unreadable, std::back_inserter(summary_.unreadable));
    summary_.stamps.by_path.merge(encoded.stamps.by_path);
    measured_stamps_.append(encoded.separate_stamps);
    for (const Reject& one : encoded.rejects) {
      reject(one);
    }
    if (summary_.unreadable.size() > kMaxUnreadable) {
      refuse(concat("more than ", kMaxUnreadable, " unreadable utterances"));
    }
    if (table_.size() + encoded.entries.size() > kMaxUtterances) {
      throw InputError(concat(corpus_, " has more than ", kMaxUtterances, " utterances: split it, and mix the parts"));
    }
    repeats_.add(encoded);
    append(std::move(encoded));
  }

  void finish() {
    if (table_.empty()) {
      refuse("no utterance that can be read");
    }
    write_end();
    if (const std::vector<bool> repeats = repeats_.find(path_); !repeats.empty()) {
      rewrite_without(repeats);
    }
    file_->sync();
  }

 private:
  void append(EncodedPart encoded) {
    if (encoded.entries.empty()) {
      return;
    }
    encoded.part.first = table_.size();
    summary_.parts.push_back(std::move(encoded.part));
    summary_.has_shards = summary_.has_shards || encoded.is_shard;
    content_.add(encoded.content.text());
    for (IndexEntry& entry : encoded.entries) {
      entry.record_offset += written_;
      table_.push_back(entry);
    }
    write(encoded.records);
  }

  /// Writes all that follows the records.
  void write_end() {
    write(std::string((sizeof(IndexEntry) - (written_ % sizeof(IndexEntry))) % sizeof(IndexEntry), '\0'));
    IndexTrailer trailer{.table_offset = written_, .utterances = table_.size(), .version = version_};
    Checksum checksum;
    for (std::string block; !table_.empty(); block.clear()) {
      for (; !table_.empty() && block.size() < (1U << 20U); table_.pop_front()) {
        block.append(reinterpret_cast<const char*>(&table_.front()), sizeof(IndexEntry));
      }
      checksum.add(block);
      write(block);
    }
    summary_.content = content_.text();
    const std::string summary =
        summary_.bytes() + (version_ > 1 ? separate_stamps_.bytes() + measured_stamps_.bytes() : "");
    std::ranges::copy(checksum.add(summary).text(), trailer.checksum.begin());
    std::ranges::copy(kIndexMagic, trailer.magic.begin());
    write(summary + little_endian(trailer));
  }

  void rewrite_without(const std::vector<bool>& repeats) {
    const IndexFile whole(path_);
    const std::filesystem::path shorter = path_.string() + ".tmp";
    file_.emplace(shorter, O_WRONLY | O_CREAT | O_EXCL);
    rename_path(shorter, path_);  // `whole` keeps the first file open
    written_ = 0;
    content_ = {};
    summary_.parts.clear();
    for (std::size_t part = 0; part < whole.summary().parts.size(); ++part) {
      EncodedPart kept;
      whole.read(whole.summary().parts[part].first, whole.end_of(part), [&](std::size_t place, const Utterance& u) {
        if (repeats[place]) {
          rejects_.add("a repeat of an earlier utterance", [&] { return u.key; });
        } else {
          kept.add(u);
        }
      });
      append(std::move(kept));
    }
    write_end();
  }

  void write(std::string_view bytes) {
    file_->write(bytes);
    written_ += bytes.size();
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    const std::vector<Reject>& bad = summary_.unreadable;
    throw InputError(
        concat(corpus_, " has ", problem,
               bad.empty() ? ": check the path" : concat(". The first, '", bad[0].key, "': ", bad[0].reason)));
  }

  std::filesystem::path path_;
  std::uint8_t version_;
  std::optional<File> file_;
  std::string corpus_;
  IndexSummary summary_;
  RejectList rejects_{summary_.rejects};
  std::uint64_t written_ = 0;
  std::deque<IndexEntry> table_;
  RepeatFinder repeats_;
  // The reading thread's stamps and the workers' are kept apart, so that their order does not depend on the workers.
  SeparateStamps separate_stamps_;
  SeparateStamps measured_stamps_;
  Checksum content_;
};

}  // namespace etude::detail
