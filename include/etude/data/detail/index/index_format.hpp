// The parts of an index file. Its name ends in `.v2.index`, after its `reader_version`. Numbers are little-endian.
//
// records  For each utterance, ten LEB128 numbers: flags, the bytes that its source shares with its part's, its line,
//          the bits of its start and duration, its channel plus one, its offset and bytes in a shard, and its first
//          frame and frames. Then its key, the rest of its source, its transcript and its extras, each behind its
//          length, and the record's FNV-1a.
// table    Aligned to 16 bytes, an IndexEntry for each utterance. A machine's ranks share one mapping.
// summary  In the records' coding: a checksum of the content, flags, the parts (a shard or 2,048 rows each), the
//          watched files with their sizes and times, the rejects, what is unreadable, and the stamps of separate files.
// trailer  An IndexTrailer, whose checksum is an XXH64.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "etude/data/manifest.hpp"
#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

inline constexpr std::string_view kIndexMagic = "etudeidx";

/// The file is the records, the table, a summary, and this trailer.
struct IndexTrailer {
  std::uint64_t table_offset = 0;
  std::uint64_t utterances = 0;
  /// Of the table and the summary, in hexadecimal.
  std::array<char, 16> checksum{};
  /// The `reader_version`. It is in the file's name too, so that each version makes and keeps its own index.
  std::uint64_t version = kReaderVersion;
  std::array<char, 8> magic{};
};

/// One row of the table.
struct IndexEntry {
  std::uint64_t record_offset;
  std::uint32_t source_len;
  std::uint32_t target_len;
};

/// Utterances in a row that are from one shard, or from one manifest.
struct IndexPart {
  std::uint64_t first = 0;
  /// The utterances' `file`, and the first utterance's `source`. The others store only how their sources differ.
  std::shared_ptr<const std::string> file{};
  std::string source{};
};

inline void put_number(std::string& out, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7U) {
    out.push_back(static_cast<char>(value | 0x80U));
  }
  out.push_back(static_cast<char>(value));
}

inline void put_text(std::string& out, std::string_view text) {
  put_number(out, text.size());
  out += text;
}

/// FNV-1a, which is quick on a few bytes.
inline std::uint32_t record_checksum(std::string_view bytes) {
  std::uint32_t hash = 2166136261U;
  for (const char byte : bytes) {
    hash = (hash ^ static_cast<unsigned char>(byte)) * 16777619U;
  }
  return hash;
}

/// Appends all of an utterance but its lengths and its file.
inline void put_record(std::string& out, const Utterance& u, const IndexPart& part) {
  const std::array flags{u.has_target,
                         u.has_key,
                         u.beside_manifest_first,
                         u.rounded_duration,
                         u.duration.has_value(),
                         u.kind != SourceKind::audio,
                         u.kind == SourceKind::raw_features,
                         u.reader_version > 1,
                         u.unit_scale,
                         u.is_packed};
  const std::size_t start = out.size();
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < flags.size(); ++i) {
    bits |= flags[i] ? 1U << i : 0U;
  }
  const std::size_t shared = std::ranges::mismatch(u.source, part.source).in1 - u.source.begin();
  for (const std::uint64_t number :
       {bits, std::uint64_t{shared}, static_cast<std::uint64_t>(u.line), std::bit_cast<std::uint64_t>(u.start),
        std::bit_cast<std::uint64_t>(u.duration.value_or(0)), static_cast<std::uint64_t>(u.channel.value_or(-1) + 1),
        u.offset, u.bytes, std::uint64_t{u.first_frame}, std::uint64_t{u.num_frames}}) {
    put_number(out, number);
  }
  put_text(out, u.key);
  put_text(out, std::string_view(u.source).substr(shared));
  put_text(out, u.target);
  put_text(out, u.extra_text);
  put_number(out, record_checksum(std::string_view(out).substr(start)));
}

/// Reads what `put_number` and `put_text` wrote. Past the end the reader gives zeros and empty texts, and is no longer
/// `good`.
class RecordReader {
 public:
  explicit RecordReader(std::string_view bytes) : rest_(bytes) {}

  bool good() const { return good_; }
  std::string_view rest() const { return rest_; }

  std::uint64_t number() {
    std::uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const std::uint64_t byte = static_cast<unsigned char>(rest_.front());
      rest_.remove_prefix(1);
      value |= (byte & 0x7fU) << shift;
      if (byte < 0x80) {
        return value;
      }
    }
    good_ = false;
    return 0;
  }

  std::string_view text() {
    const std::uint64_t size = number();
    good_ = good_ && size <= rest_.size();
    const std::string_view found = rest_.substr(0, size);
    rest_.remove_prefix(found.size());
    return found;
  }

  /// The next record.
  Utterance utterance(const IndexEntry& entry, const IndexPart& part) {
    const std::string_view record = rest_;
    const std::uint64_t bits = number();
    const auto flag = [bits](unsigned place) { return ((bits >> place) & 1U) != 0; };
    Utterance u{.source = part.source.substr(0, number()),
                .source_len = entry.source_len,
                .target_len = entry.target_len,
                .has_target = flag(0),
                .file = part.file,
                .line = static_cast<std::int64_t>(number()),
                .start = std::bit_cast<double>(number()),
                .has_key = flag(1),
                .beside_manifest_first = flag(2),
                .rounded_duration = flag(3),
                .unit_scale = flag(8),
                .reader_version = flag(7) ? kReaderVersion : std::uint8_t{1},
                .is_packed = flag(9)};
    if (const auto duration = std::bit_cast<double>(number()); flag(4)) {
      u.duration = duration;
    }
    if (const std::uint64_t channel = number(); channel > 0) {
      u.channel = static_cast<std::uint16_t>(channel - 1);
    }
    if (flag(5)) {
      u.kind = flag(6) ? SourceKind::raw_features : SourceKind::features;
    }
    u.offset = number();
    u.bytes = number();
    u.first_frame = number();
    u.num_frames = number();
    u.key = text();
    u.source += text();
    u.target = text();
    u.extra_text = text();
    const std::uint32_t checksum = record_checksum(record.substr(0, record.size() - rest_.size()));
    good_ = number() == checksum && good_;
    return u;
  }

 private:
  std::string_view rest_;
  bool good_ = true;
};

}  // namespace etude::detail
