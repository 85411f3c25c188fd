// A run of utterances in the index's coding.
#pragma once

#include <limits>
#include <string>
#include <vector>

#include "etude/data/detail/index/index_format.hpp"
#include "etude/data/detail/index/stamps.hpp"

namespace etude::detail {

/// A manifest is cut into parts of this many utterances. Another size would change the index's checksum of the content.
inline constexpr std::size_t kManifestPartSize = 2048;

/// No two utterances may have the same identity: the key, or the audio's place if the key is only a default.
inline std::string identity_of(const Utterance& u, const std::string& source) {
  if (u.has_key) {
    return u.key;
  }
  return source + "\n" + little_endian(u.offset) + little_endian(u.start) + little_endian(u.duration.value_or(0));
}

/// A shard's keys need not differ from another shard's, so utterances that agree in all this are only likely to be one.
/// Their members' bytes decide. Only a manifest, such as NeMo's, may give one recording several transcripts.
inline std::string likeness_of(const Utterance& u) {
  const bool has_manifest = u.file && *u.file != u.source;
  return u.key + "\n" + little_endian(u.bytes) + little_endian(u.start) + little_endian(u.duration.value_or(0)) +
         (has_manifest ? u.target : "");
}

/// One part of an index as it will be written, with the faults that were found in the part's source.
struct EncodedPart {
  IndexPart part{};
  std::string records{};
  /// Their offsets count from this part's first record.
  std::vector<IndexEntry> entries{};
  std::vector<std::size_t> identities{};
  Checksum content{};
  bool is_shard = false;
  std::vector<Reject> unreadable{};
  /// Files that were looked into, and that the rows alone do not vouch for.
  Stamps stamps{};
  SeparateStamps separate_stamps{};
  std::vector<Reject> rejects{};
  /// For each utterance, whether it is known by its likeness, and is left out if it repeats another.
  std::vector<bool> by_likeness{};

  void add(const Utterance& u) {
    if (entries.empty()) {
      part = {.file = u.file, .source = u.source};
    }
    const auto stored = [](std::int64_t length) {
      return static_cast<std::uint32_t>(std::min<std::int64_t>(length, std::numeric_limits<std::uint32_t>::max()));
    };
    entries.push_back({records.size(), stored(u.source_len), stored(u.target_len)});
    put_record(records, u, part);
    by_likeness.push_back(is_shard && !u.has_key && u.reader_version > 1);
    identities.push_back(std::hash<std::string>()(by_likeness.back() ? likeness_of(u) : identity_of(u, u.source)));
    content.add(std::string_view(u.key).substr(u.has_key ? 0 : u.key.rfind('/') + 1));
    content.add(little_endian(u.source_len)).add(little_endian(u.target_len)).add(u.target);
  }

  std::vector<Utterance> utterances() const {
    std::vector<Utterance> all;
    all.reserve(entries.size());
    RecordReader in(records);
    for (const IndexEntry& entry : entries) {
      all.push_back(in.utterance(entry, part));
    }
    return all;
  }
};

}  // namespace etude::detail
