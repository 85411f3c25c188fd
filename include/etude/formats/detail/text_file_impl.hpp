// The definitions for etude/formats/text_file.hpp.
#pragma once

#include <cerrno>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <system_error>

#include "etude/formats/detail/binary_formats.hpp"
#include "etude/formats/detail/gzip.hpp"
#include "etude/formats/text_file.hpp"

namespace etude {

namespace detail {

ETUDE_INLINE std::string_view trimmed(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

ETUDE_INLINE std::optional<double> number_in(std::string_view text) {
  text = trimmed(text);
  double value = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, fault] = std::from_chars(std::to_address(text.begin()), end, value);
  return stop == end && fault == std::errc() ? std::optional(value) : std::nullopt;
}

ETUDE_INLINE LineReader::LineReader(const std::filesystem::path& path, OnProgress on_progress)
    : name_(path.string()), on_progress_(std::move(on_progress)), in_(path, std::ios::binary) {
  if (!in_) {
    throw InputError(concat("cannot open ", name_, ": ", std::generic_category().message(errno), "; check the path"));
  }
  if (std::filesystem::is_directory(path)) {
    throw InputError(name_ + " is a folder: name a file in it");
  }
  if (std::filesystem::is_regular_file(path)) {
    refuse_binary_format(name_, InputFile(path).read_up_to(0, 16));
  }
  if (in_.peek() == 0x1f && std::filesystem::is_regular_file(path)) {
    gzip_ = std::make_unique<GzipBuffer>(path);
  }
}

ETUDE_INLINE bool LineReader::next(std::string& line) {
  constexpr int end = std::char_traits<char>::eof();
  std::streambuf& bytes = gzip_ ? static_cast<std::streambuf&>(*gzip_) : *in_.rdbuf();
  if (held_) {
    line = *std::exchange(held_, std::nullopt);
    return true;
  }
  line.clear();
  if (bytes.sgetc() == end) {
    return false;
  }
  if (++number_ % 4096 == 0 && on_progress_) {
    report_progress();
  }
  int byte = bytes.sbumpc();
  for (; byte != end && byte != '\n' && byte != '\r'; byte = bytes.sbumpc()) {
    line.push_back(static_cast<char>(byte));
    if (line.size() > kMaxLineBytes) {
      fail("the line is longer than 16 MiB: check that this is the right file");
    }
  }
  if (byte == '\r' && bytes.sgetc() == '\n') {
    bytes.sbumpc();
  }
  // Files that were joined with `cat` have marks in the middle too.
  if (line.starts_with("\xef\xbb\xbf")) {
    line.erase(0, 3);
  }
  if (!is_utf8_text(line)) {
    fail("this is not UTF-8 text: convert the file, as with `iconv -f ENCODING -t UTF-8`");
  }
  return true;
}

ETUDE_INLINE void LineReader::report_progress() {
  std::error_code code;
  const auto size = static_cast<double>(std::filesystem::file_size(name_, code));
  on_progress_(*this, code ? 0 : static_cast<double>(gzip_ ? gzip_->packed_bytes() : std::int64_t{in_.tellg()}) / size);
}

ETUDE_INLINE bool LineReader::next_filled(std::string& line) {
  while (next(line)) {
    if (const std::string_view text = trimmed(line); !text.empty()) {
      if (text.size() < line.size()) {
        line = std::string(text);
      }
      return true;
    }
  }
  return false;
}

ETUDE_INLINE void LineReader::fail(const std::string& problem) const {
  throw InputError(concat(name_, ":", number_, ": ", problem));
}

ETUDE_INLINE std::string read_settings(const std::filesystem::path& path, std::size_t most_mib) {
  LineReader reader(path);
  std::string text;
  for (std::string line; reader.next(line);) {
    text += line + "\n";
    if (text.size() > most_mib << 20U) {
      reader.fail(concat("the file is longer than ", most_mib, " MiB: check that it is a config"));
    }
  }
  return text;
}

}  // namespace detail

ETUDE_INLINE std::vector<std::string> read_lines(const std::filesystem::path& path) {
  detail::LineReader reader(path);
  std::vector<std::string> lines;
  for (std::string line; reader.next(line);) {
    lines.push_back(line);
  }
  return lines;
}

}  // namespace etude
