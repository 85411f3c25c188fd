// Places in Kaldi's archives, as its scp files name them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "etude/formats/detail/stored_matrix.hpp"

namespace etude::detail {

/// "feats.ark:17", or "feats.ark:17[10:49]" for some of the rows.
struct ArchivePlace {
  std::string path;
  std::uint64_t offset = 0;
  /// The text between the brackets.
  std::string range{};
};

inline std::optional<std::uint64_t> whole_number_in(std::string_view text) {
  std::uint64_t value = 0;
  const char* const end = std::to_address(text.end());
  const auto [stop, fault] = std::from_chars(std::to_address(text.begin()), end, value);
  return stop == end && fault == std::errc() ? std::optional(value) : std::nullopt;
}

inline std::optional<ArchivePlace> archive_place(std::string_view source) {
  std::string_view range;
  if (const std::size_t open = source.ends_with(']') ? source.rfind('[') : std::string_view::npos;
      open != std::string_view::npos) {
    range = source.substr(open + 1, source.size() - open - 2);
    source = source.substr(0, open);
  }
  const std::size_t colon = source.rfind(':');
  const auto offset = colon != std::string_view::npos ? whole_number_in(source.substr(colon + 1)) : std::nullopt;
  if (!offset) {
    return std::nullopt;
  }
  return ArchivePlace{std::string(source.substr(0, colon)), *offset, std::string(range)};
}

/// The bytes of a recording or a matrix in an archive.
struct ArchiveEntry {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  /// 0 for a recording.
  std::uint64_t rows = 0;
};

/// Kaldi stores WAV files and matrices as they are. kaldiio also stores other audio and NumPy files, behind a length.
inline ArchiveEntry kaldi_entry(const InputFile& file, std::uint64_t at) {
  const std::string what = concat("the entry at byte ", at);
  const std::string head = file.read(at, 8, what);
  ArchiveEntry entry{.offset = at};
  const bool numpy = head.starts_with("NPY");
  if (numpy || head.starts_with("AUDIO")) {
    const std::uint64_t tag = numpy ? 3 : 5;
    const std::uint64_t width = static_cast<unsigned char>(head[tag]);
    file.expect(width <= 8, what);
    entry = {at + tag + 1 + width,
             number_at<std::uint64_t>(file.read(at + tag + 1, width, what) + std::string(8, '\0'))};
  } else if (head.starts_with("RIFF")) {
    entry.bytes = std::uint64_t{8} + number_at<std::uint32_t>(head, 4);
  } else if (!head.starts_with(kKaldiMagic)) {
    file.fail(what +
              " is neither a recording nor a binary matrix: check that the scp file is this archive's. Convert " +
              "a text archive with `copy-feats scp:feats.scp ark,scp:new.ark,new.scp`");
  }
  if (numpy || head.starts_with(kKaldiMagic)) {
    const StoredMatrix matrix = stored_matrix(file, entry.offset);
    entry.bytes = matrix.end() - entry.offset;
    entry.rows = matrix.rows;
  }
  file.expect(entry.bytes > 0, what);
  file.expect_range(entry.offset, entry.bytes, what);
  return entry;
}

}  // namespace etude::detail
