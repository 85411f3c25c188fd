// Writes an index, a part at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/detail/index/index_file.hpp"
#include "etude/data/detail/index/reject_list.hpp"
#include "etude/formats/files.hpp"

namespace etude::detail {

class IndexWriter {
 public:
  static constexpr std::size_t kMaxUnreadable = 100000;
  static constexpr std::size_t kMaxUtterances = 4000000000;

  /// `corpus` is for messages.
  IndexWriter(const std::filesystem::path& path, std::string corpus, IndexSummary summary)
      : path_(path),
        file_(path, O_WRONLY | O_CREAT | O_EXCL),
        corpus_(std::move(corpus)),
        summary_(std::move(summary)) {}

  std::int64_t size() const { return std::ssize(table_); }
  void watch(const std::filesystem::path& path) { summary_.stamps.watch(path); }
  void reject(const Reject& reject) {
    rejects_.add(reject.reason, [&] { return reject.key; });
  }

  void add(EncodedPart encoded) {
    std::ranges::move(encoded.unreadable, std::back_inserter(summary_.unreadable));
    summary_.stamps.by_path.merge(encoded.stamps.by_path);
    if (summary_.unreadable.size() > kMaxUnreadable) {
      refuse(concat("more than ", kMaxUnreadable, " unreadable utterances"));
    }
    if (table_.size() + encoded.entries.size() > kMaxUtterances) {
      throw InputError(concat(corpus_, " has more than ", kMaxUtterances, " utterances: split it, and mix the parts"));
    }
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
    identities_.insert(identities_.end(), encoded.identities.begin(), encoded.identities.end());
    write(encoded.records);
  }

  void finish() {
    if (table_.empty()) {
      refuse("no utterance that can be read");
    }
    write(std::string((sizeof(IndexEntry) - (written_ % sizeof(IndexEntry))) % sizeof(IndexEntry), '\0'));
    IndexTrailer trailer{.table_offset = written_, .utterances = table_.size()};
    Checksum checksum;
    for (std::string block; !table_.empty(); block.clear()) {
      for (; !table_.empty() && block.size() < (1U << 20U); table_.pop_front()) {
        block.append(reinterpret_cast<const char*>(&table_.front()), sizeof(IndexEntry));
      }
      checksum.add(block);
      write(block);
    }
    summary_.content = content_.text();
    const std::string summary = summary_.bytes();
    std::ranges::copy(checksum.add(summary).text(), trailer.checksum.begin());
    std::ranges::copy(kIndexMagic, trailer.magic.begin());
    write(summary + little_endian(trailer));
    require_no_repeats();
    file_.sync();
  }

 private:
  void write(std::string_view bytes) {
    file_.write(bytes);
    written_ += bytes.size();
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    const std::vector<Reject>& bad = summary_.unreadable;
    throw InputError(
        concat(corpus_, " has ", problem,
               bad.empty() ? ": check the path" : concat(". The first, '", bad[0].key, "': ", bad[0].reason)));
  }

  /// Only the utterances whose hashes are equal are read back and compared.
  void require_no_repeats() const {
    std::vector<std::size_t> sorted(identities_.begin(), identities_.end());
    std::ranges::sort(sorted);
    std::vector<std::size_t> repeated;
    for (std::size_t i = 1; i < sorted.size(); ++i) {
      if (sorted[i] == sorted[i - 1]) {
        repeated.push_back(sorted[i]);
      }
    }
    if (repeated.empty()) {
      return;
    }
    const IndexFile index(path_);
    std::map<std::string, std::size_t> seen;
    for (std::size_t i = 0; i < identities_.size(); ++i) {
      if (!std::ranges::binary_search(repeated, identities_[i])) {
        continue;
      }
      const Utterance u = index.at(i);
      if (const auto [other, fresh] = seen.emplace(identity_of(u, u.audio_path().lexically_normal()), i); !fresh) {
        throw InputError(concat(u.where(), u.has_key ? ": the key '" : ": the audio '", u.key, "' is also at ",
                                index.at(other->second).where(),
                                u.has_key ? ": give each utterance a key of its own"
                                          : R"(: remove one, or give each a "key" of its own to use both)"));
      }
    }
  }

  std::filesystem::path path_;
  File file_;
  std::string corpus_;
  IndexSummary summary_;
  RejectList rejects_{summary_.rejects};
  std::uint64_t written_ = 0;
  std::deque<IndexEntry> table_;
  std::deque<std::size_t> identities_;
  Checksum content_;
};

}  // namespace etude::detail
