// An index that is open for reading.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "etude/data/detail/index/index_format.hpp"
#include "etude/data/detail/index/stamps.hpp"

namespace etude::detail {

/// All that an index holds beside its utterances.
struct IndexSummary {
  std::vector<IndexPart> parts{};
  Stamps stamps{};
  std::vector<Reject> rejects{};
  std::vector<Reject> unreadable{};
  /// A checksum of the keys, the lengths and the transcripts, and of where the parts begin. It has no paths.
  std::string content{};
  bool has_shards = false;
  /// Whether `CorpusOptions::seconds_of` was given. If not, some of the unreadable may be readable with it.
  bool has_measured_any_format = false;

  std::string bytes() const {
    std::string out;
    put_text(out, content);
    put_number(out, (has_shards ? 1U : 0U) | (has_measured_any_format ? 2U : 0U));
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
    return summary;
  }
};

/// Any thread may call it.
class IndexFile {
 public:
  /// Throws InputError for a file that is missing, damaged or of another version.
  explicit IndexFile(const std::filesystem::path& path) : file_(path) {
    expect(file_.size() >= sizeof(IndexTrailer));
    const std::uint64_t end = file_.size() - sizeof(IndexTrailer);
    file_.read_into(&trailer_, end, sizeof(IndexTrailer));
    expect(std::ranges::equal(trailer_.magic, kIndexMagic) && trailer_.version == kIndexVersion &&
           trailer_.table_offset % sizeof(IndexEntry) == 0 && trailer_.table_offset <= end &&
           trailer_.utterances <= (end - trailer_.table_offset) / sizeof(IndexEntry));
    map_from(trailer_.table_offset);
    const std::string_view checked(mapped_.get() + (trailer_.table_offset - mapped_from_), end - trailer_.table_offset);
    expect(Checksum().add(checked).text() == id());
    table_ = {reinterpret_cast<const IndexEntry*>(checked.data()), trailer_.utterances};
    RecordReader in(checked.substr(table_.size_bytes()));
    summary_ = IndexSummary::read(in);
    const std::vector<IndexPart>& parts = summary_.parts;
    expect(in.good() && !parts.empty() && parts.front().first == 0 && parts.back().first < table_.size() &&
           std::ranges::is_sorted(parts, {}, &IndexPart::first));
  }

  const std::filesystem::path& path() const { return file_.path(); }
  /// It differs for any two indexes that differ.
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
    const std::string records = file_.read(from, to - from, "a record");
    RecordReader in(records);
    for (std::size_t index = first; index < end; ++index) {
      const auto after = std::ranges::upper_bound(summary_.parts, index, {}, &IndexPart::first);
      Utterance utterance = in.utterance(table_[index], *(after - 1));
      expect(in.good());
      visit(index, std::move(utterance));
    }
  }

  Utterance at(std::size_t index) const {
    Utterance found;
    read(index, index + 1, [&](std::size_t, Utterance utterance) { found = std::move(utterance); });
    return found;
  }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(char* start) const { ::munmap(start, bytes); }
  };

  void expect(bool ok) const {
    if (!ok) {
      file_.fail("the index is damaged: remove it, and it is made again");
    }
  }

  void map_from(std::uint64_t offset) {
    mapped_from_ = offset - (offset % ::sysconf(_SC_PAGESIZE));
    const std::size_t bytes = file_.size() - mapped_from_;
    void* start = ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file_.descriptor(), static_cast<off_t>(mapped_from_));
    if (start == MAP_FAILED) {
      throw Error(concat("cannot map ", path().string(), " into memory: ", std::generic_category().message(errno),
                         "; set index_dir to a folder on another file system"));
    }
    mapped_ = {static_cast<char*>(start), Unmap{bytes}};
  }

  InputFile file_;
  IndexTrailer trailer_;
  std::unique_ptr<char, Unmap> mapped_{nullptr, Unmap{0}};
  std::uint64_t mapped_from_ = 0;
  std::span<const IndexEntry> table_;
  IndexSummary summary_;
};

}  // namespace etude::detail
