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

/// An upper bound: characters from U+1000 on count as two columns, since all wide characters are among them.
inline std::size_t columns_of(const Utf8Character& character) { return character.code >= 0x1000 ? 2 : 1; }

inline std::size_t columns_of(std::string_view text) {
  std::size_t columns = 0;
  while (!text.empty()) {
    columns += columns_of(take_character(text));
  }
  return columns;
}

/// As many whole characters as fit, from the start.
inline std::string_view fitting(std::string_view text, std::size_t width) {
  std::size_t columns = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const std::size_t start = text.size() - rest.size();
    columns += columns_of(take_character(rest));
    if (columns > width) {
      return text.substr(0, start);
    }
  }
  return text;
}

inline std::string right_aligned(const std::string& text, std::size_t width) {
  return std::string(width - std::min(width, columns_of(text)), ' ') + text;
}

/// Puts the items after `line`, with `gap` between them, and starts a new line at `indent` where an item does not fit.
/// An item is cut only if it is wider than a line. Control characters become question marks.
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

/// Lays out a text's words as `flowed` does.
inline std::vector<std::string> wrapped(const std::string& start, std::string text, std::size_t indent,
                                        std::size_t width) {
  std::ranges::replace(text, '\n', ' ');
  return flowed(start, split(text, ' '), " ", indent, width);
}

}  // namespace etude::detail
