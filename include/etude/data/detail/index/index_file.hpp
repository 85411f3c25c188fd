// An index that is open for reading: a file, or an index that lives in memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "etude/data/detail/index/encoded_part.hpp"
#include "etude/data/detail/index/reject_list.hpp"
#include "etude/formats/detail/mapped_file.hpp"

namespace etude::detail {

/// All that an index holds beside its utterances.
struct IndexSummary {
  std::vector<IndexPart> parts{};
  Stamps stamps{};
  std::vector<Reject> rejects{};
  std::vector<Reject> unreadable{};
  /// A checksum of the keys, the lengths and the transcripts, and of where the parts begin, but of no path.
  std::string content{};
  bool has_shards = false;
  /// Whether `CorpusOptions::seconds_of` was given. If not, some of the unreadable may be readable with it.
  bool has_measured_any_format = false;
  /// The same for `use_ffmpeg`.
  bool has_used_ffmpeg = false;

  /// The stamps of separate files follow these bytes.
  std::string bytes() const {
    std::string out;
    put_text(out, content);
    put_number(out, (has_shards ? 1U : 0U) | (has_measured_any_format ? 2U : 0U) | (has_used_ffmpeg ? 4U : 0U));
    put_number(out, parts.size());
    for (const IndexPart& part : parts) {
      put_number(out, part.first);
      put_text(out, *part.file);
      put_text(out, part.source);
    }
    put_number(out, stamps.by_path.size());
    for (const auto& [path, stamp] : stamps.by_path) {
      put_text(out, path);
      put_text(out, stamp);
    }
    for (const std::vector<Reject>* list : {&rejects, &unreadable}) {
      put_number(out, list->size());
      for (const Reject& reject : *list) {
        put_text(out, reject.key);
        put_text(out, reject.reason);
        put_number(out, reject.count);
      }
    }
    return out;
  }

  static IndexSummary read(RecordReader& in) {
    IndexSummary summary{.content = std::string(in.text())};
    const std::uint64_t flags = in.number();
    summary.has_shards = (flags & 1U) != 0;
    summary.has_measured_any_format = (flags & 2U) != 0;
    summary.has_used_ffmpeg = (flags & 4U) != 0;
    for (std::uint64_t left = in.number(); left > 0 && in.good(); --left) {
      summary.parts.push_back({in.number(), std::make_shared<const std::string>(in.text()), std::string(in.text())});
    }
    for (std::uint64_t left = in.number(); left > 0 && in.good(); --left) {
      const std::string path(in.text());
      summary.stamps.by_path[path] = in.text();
    }
    for (std::vector<Reject>* list : {&summary.rejects, &summary.unreadable}) {
      for (std::uint64_t left = in.number(); left > 0 && in.good(); --left) {
        list->push_back({std::string(in.text()), std::string(in.text()), static_cast<std::int64_t>(in.number())});
      }
    }
    summary.stamps.separate = in.rest();
    return summary;
  }
};

/// Any thread may call it.
class IndexFile {
 public:
  /// Throws InputError for a file that is missing, damaged or of another version.
  explicit IndexFile(const std::filesystem::path& path) : path_(path), file_(std::make_unique<InputFile>(path)) {
    expect(file_->size() >= sizeof(IndexTrailer));
    const std::uint64_t end = file_->size() - sizeof(IndexTrailer);
    file_->read_into(&trailer_, end, sizeof(IndexTrailer));
    expect(std::ranges::equal(trailer_.magic, kIndexMagic) && trailer_.version >= 1 &&
           trailer_.version <= kReaderVersion && trailer_.table_offset % sizeof(IndexEntry) == 0 &&
           trailer_.table_offset <= end && trailer_.utterances <= (end - trailer_.table_offset) / sizeof(IndexEntry));
    mapped_ = map_file(*file_, trailer_.table_offset, PROT_READ);
    const std::string_view checked(mapped_.get(), end - trailer_.table_offset);
    expect(Checksum().add(checked).text() == id());
    table_ = {reinterpret_cast<const IndexEntry*>(checked.data()), trailer_.utterances};
    RecordReader in(checked.substr(table_.size_bytes()));
    summary_ = IndexSummary::read(in);
    const std::vector<IndexPart>& parts = summary_.parts;
    expect(in.good() && !parts.empty() && parts.front().first == 0 && parts.back().first < table_.size() &&
           std::ranges::is_sorted(parts, {}, &IndexPart::first));
  }

  /// An index in memory, with the manifest's lengths as they are.
  explicit IndexFile(const Manifest& manifest) {
    Checksum content;
    for (auto next = manifest.utterances.begin(); next != manifest.utterances.end();) {
      EncodedPart encoded;
      do {
        encoded.add(*next++);
      } while (next != manifest.utterances.end() && next->file == encoded.part.file &&
               encoded.entries.size() < kManifestPartSize);
      summary_.parts.push_back({entries_.size(), encoded.part.file, encoded.part.source});
      for (const IndexEntry& entry : encoded.entries) {
        entries_.push_back({records_.size() + entry.record_offset, entry.source_len, entry.target_len});
      }
      records_ += encoded.records;
      content.add(encoded.content.text());
    }
    if (std::ranges::any_of(manifest.utterances, [](const Utterance& u) { return u.recording != nullptr; })) {
      std::ranges::transform(manifest.utterances, std::back_inserter(recordings_), &Utterance::recording);
    }
    RejectList rejects(summary_.rejects);
    for (const Reject& reject : manifest.rejects) {
      rejects.add(reject.reason, [&] { return reject.key; });
    }
    summary_.content = content.text();
    trailer_.table_offset = records_.size();
    table_ = entries_;
  }

  /// Empty for an index in memory.
  const std::filesystem::path& path() const { return path_; }
  /// A checksum that differs for any two index files that differ.
  std::string id() const { return {trailer_.checksum.begin(), trailer_.checksum.end()}; }
  const IndexSummary& summary() const { return summary_; }
  std::span<const IndexEntry> table() const { return table_; }

  /// Where a part ends.
  std::size_t end_of(std::size_t part) const {
    return part + 1 < summary_.parts.size() ? summary_.parts[part + 1].first : table_.size();
  }

  /// Visits utterances `first` to `end`, whose records are read in one call.
  void read(std::size_t first, std::size_t end, const std::function<void(std::size_t, Utterance)>& visit) const {
    const std::uint64_t from = table_[first].record_offset;
    const std::uint64_t to = end < table_.size() ? table_[end].record_offset : trailer_.table_offset;
    expect(from <= to && to <= trailer_.table_offset);
    const std::string records = file_ ? file_->read(from, to - from, "a record") : records_.substr(from, to - from);
    RecordReader in(records);
    for (std::size_t index = first; index < end; ++index) {
      const auto after = std::ranges::upper_bound(summary_.parts, index, {}, &IndexPart::first);
      Utterance utterance = in.utterance(table_[index], *(after - 1));
      expect(in.good());
      utterance.recording = recordings_.empty() ? nullptr : recordings_[index];
      visit(index, std::move(utterance));
    }
  }

  Utterance at(std::size_t index) const {
    Utterance found;
    read(index, index + 1, [&](std::size_t, Utterance utterance) { found = std::move(utterance); });
    return found;
  }

 private:
  void expect(bool ok) const {
    if (!ok) {
      throw Damaged(path_.string() + ": the index is damaged: remove it, and it is made again");
    }
  }

  std::filesystem::path path_;
  std::unique_ptr<InputFile> file_;
  std::shared_ptr<char> mapped_;
  // An index in memory has these two in place of the file.
  std::string records_;
  std::vector<IndexEntry> entries_;
  /// Empty unless a recording is in memory too.
  std::vector<std::shared_ptr<const std::string>> recordings_;

  IndexTrailer trailer_;
  std::span<const IndexEntry> table_;
  IndexSummary summary_;
};

}  // namespace etude::detail
