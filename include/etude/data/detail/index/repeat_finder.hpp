// Finds the utterances that an index has more than once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "etude/data/detail/index/index_file.hpp"
#include "etude/data/detail/parquet_source.hpp"

namespace etude::detail {

/// Takes 12 bytes for each utterance. Only the utterances whose hashes are equal are read back and compared.
class RepeatFinder {
 public:
  explicit RepeatFinder(std::shared_ptr<const ParquetReader> parquet) : parquet_(std::move(parquet)) {}

  void add(const EncodedPart& part) {
    hashes_.insert(hashes_.end(), part.identities.begin(), part.identities.end());
    by_likeness_.insert(by_likeness_.end(), part.by_likeness.begin(), part.by_likeness.end());
  }

  /// Marks each member of a shard that repeats an earlier member; gives nothing if there is no repeat. Throws
  /// InputError for a repeat in a manifest, which its owner can mend, and for a repeat with another transcript.
  std::vector<bool> find(const std::filesystem::path& path) const {
    std::vector<std::uint32_t> places(hashes_.size());
    std::iota(places.begin(), places.end(), 0);
    std::ranges::sort(places, {}, [this](std::uint32_t place) { return std::pair(hashes_[place], place); });
    std::optional<IndexFile> index;
    std::vector<bool> repeats;
    for (auto first = places.begin(); first != places.end();) {
      const auto end =
          std::find_if(first, places.end(), [&](std::uint32_t place) { return hashes_[place] != hashes_[*first]; });
      if (end - first > 1) {
        const IndexFile& open = index ? *index : index.emplace(path);
        compare(open, with_equal_middles(open, {first, end}), repeats);
      }
      first = end;
    }
    return repeats;
  }

 private:
  InputFile source_of(Utterance utterance) const {
    utterance.parquet = parquet_;
    return open_source(utterance);
  }

  /// Recordings of one length, in shards that each count their keys from 0, are all alike. A few bytes tell most of
  /// those recordings apart, so that the corpus is not read whole.
  std::vector<std::uint32_t> with_equal_middles(const IndexFile& index, std::span<const std::uint32_t> places) const {
    std::map<std::string, std::vector<std::uint32_t>> by_middle;
    for (const std::uint32_t place : places) {
      const Utterance u = index.at(place);
      const bool is_member = by_likeness_[place];
      by_middle[is_member ? source_of(u).read_up_to(u.bytes / 2, 64) : ""].push_back(place);
    }
    std::vector<std::uint32_t> left;
    for (const auto& [middle, equal] : by_middle) {
      if (equal.size() > 1) {
        left.insert(left.end(), equal.begin(), equal.end());
      }
    }
    return left;
  }

  void compare(const IndexFile& index, std::span<const std::uint32_t> places, std::vector<bool>& repeats) const {
    std::map<std::string, std::size_t> seen;
    for (const std::uint32_t place : places) {
      const Utterance u = index.at(place);
      const std::filesystem::path source = u.audio_path().lexically_normal();
      const auto [other, fresh] = seen.emplace(
          by_likeness_[place] ? likeness_of(u) + content_checksum(source_of(u)) : identity_of(u, source), place);
      if (fresh) {
        continue;
      }
      if (!by_likeness_[place]) {
        throw InputError(concat(u.where(), u.has_key ? ": the key '" : ": the audio '", u.key, "' is also at ",
                                index.at(other->second).where(),
                                u.has_key ? ": give each utterance a key of its own"
                                          : R"(: remove one, or give each a "key" of its own to use both)"));
      }
      if (const Utterance first = index.at(other->second); first.target != u.target) {
        throw InputError(concat(u.where(), ": '", u.key, "' is also at ", first.where(),
                                ", with the same recording and another transcript: remove the shard that is out of ",
                                "date, or name the shards as two corpora of a mixture to use both"));
      }
      repeats.resize(hashes_.size());
      repeats[place] = true;
    }
  }

  std::shared_ptr<const ParquetReader> parquet_;
  std::deque<std::size_t> hashes_;
  std::vector<bool> by_likeness_;
};

}  // namespace etude::detail
