// Fits UTF-8 text into a number of columns.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/core/detail/text.hpp"
#include "etude/report/printable.hpp"

namespace etude::detail {

/// The most columns that a byte adds. Characters from U+1000 on count as two, since all wide ones are among them.
inline std::size_t columns_of(char byte) {
  const auto value = static_cast<unsigned char>(byte);
  if (value >= 0x80 && value < 0xc0) {
    return 0;
  }
  return value >= 0xe1 ? 2 : 1;
}

inline std::size_t columns_of(std::string_view text) {
  std::size_t columns = 0;
  for (const char byte : text) {
    columns += columns_of(byte);
  }
  return columns;
}

/// As many whole characters as fit, from the start.
inline std::string_view fitting(std::string_view text, std::size_t width) {
  std::size_t end = 0;
  for (std::size_t columns = 0; end < text.size() && (columns += columns_of(text[end])) <= width;) {
    ++end;
  }
  return text.substr(0, end);
}

inline std::string right_aligned(const std::string& text, std::size_t width) {
  return std::string(width - std::min(width, columns_of(text)), ' ') + text;
}

/// Puts the items after `line`, with `gap` between them, and starts a new line at `indent` where one does not fit. An
/// item is cut only if it is wider than a line. Control characters become question marks.
inline std::vector<std::string> flowed(std::string line, std::vector<std::string> items, const std::string& gap,
                                       std::size_t indent, std::size_t width) {
  width = std::max<std::size_t>(width, 4);
  indent = std::min(indent, width / 2);
  std::vector<std::string> lines;
  bool bare = line.empty();
  for (std::string& item : items) {
    item = printable(item);
    std::ranges::replace(item, '\n', '?');
    for (std::string_view rest = item; !rest.empty();) {
      if (!bare && columns_of(line) + gap.size() + columns_of(fitting(rest, width + 2)) > width) {
        lines.push_back(std::exchange(line, std::string(indent, ' ')));
        bare = true;
      }
      line += bare ? "" : gap;
      const std::string_view part = fitting(rest, width - columns_of(line));
      line += part;
      rest.remove_prefix(part.size());
      bare = false;
    }
  }
  lines.push_back(line);
  return lines;
}

/// The same for a text's words.
inline std::vector<std::string> wrapped(const std::string& start, std::string text, std::size_t indent,
                                        std::size_t width) {
  std::ranges::replace(text, '\n', ' ');
  return flowed(start, split(text, ' '), " ", indent, width);
}

}  // namespace etude::detail
