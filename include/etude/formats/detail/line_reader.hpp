// Reads UTF-8 text a line at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "etude/core/detail/utf8.hpp"
#include "etude/core/error.hpp"
#include "etude/formats/detail/gzip.hpp"

namespace etude::detail {

std::string_view trimmed(std::string_view text);

/// Parses the whole text as a number, whatever the locale.
std::optional<double> number_in(std::string_view text);

/// Gives a file's lines without their ends, which may be LF, CRLF or CR, and without byte-order marks. The file may be
/// gzipped.
class LineReader {
 public:
  /// No real line comes near this, and a file that is not text is refused before it fills the memory.
  static constexpr std::size_t kMaxLineBytes = std::size_t{16} << 20U;

  /// Called now and then with the share of the file that has been read.
  using OnProgress = std::function<void(const LineReader&, double share)>;

  explicit LineReader(const std::filesystem::path& path, OnProgress on_progress = {});

  /// Reads the next line; false at the end.
  bool next(std::string& line);

  /// Reads the next line that is not blank, without the spaces around it.
  bool next_filled(std::string& line);

  /// Makes `next` return this line again.
  void put_back(std::string line) { held_ = std::move(line); }

  const std::string& name() const { return name_; }

  /// The number of the last line read, from 1.
  std::int64_t number() const { return number_; }

  /// Refuses the last line read.
  [[noreturn]] void fail(const std::string& problem) const;

 private:
  void report_progress();

  std::string name_;
  OnProgress on_progress_;
  std::ifstream in_;
  std::unique_ptr<GzipBuffer> gzip_;
  std::optional<std::string> held_;
  std::int64_t number_ = 0;
};

/// Reads a whole file of settings, of at most `most_mib` MiB.
std::string read_settings(const std::filesystem::path& path, std::size_t most_mib);

}  // namespace etude::detail
