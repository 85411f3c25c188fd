// The edit distance of two transcripts, 64 rows of its table at a time (Myers, 1999). A recording of hours has too many
// characters for one cell at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace etude::detail {

inline std::size_t text_distance(const std::vector<std::string>& from, const std::vector<std::string>& to) {
  std::unordered_map<std::string_view, std::size_t> numbers;
  const auto numbered = [&](const std::vector<std::string>& items) {
    std::vector<std::size_t> ids(items.size());
    std::ranges::transform(items, ids.begin(), [&](const std::string& item) {
      return numbers.emplace(item, numbers.size()).first->second;
    });
    return ids;
  };
  const std::vector<std::size_t> rows = numbered(from);
  const std::vector<std::size_t> columns = numbered(to);
  // For each column, how the table changes from the column before, in the last row so far: bit 0 is +1, and bit 1 is
  // -1.
  std::vector<std::uint8_t> changes(columns.size(), 1);
  std::vector<std::uint64_t> matches(numbers.size());
  for (std::size_t first = 0; first < rows.size(); first += 64) {
    const std::size_t last = std::min<std::size_t>(63, rows.size() - 1 - first);
    std::ranges::fill(matches, 0);
    for (std::size_t row = 0; row <= last; ++row) {
      matches[rows[first + row]] |= std::uint64_t{1} << row;
    }
    std::uint64_t rises_down = ~std::uint64_t{0};
    std::uint64_t falls_down = 0;
    for (std::size_t column = 0; column < columns.size(); ++column) {
      const std::uint64_t above = changes[column];
      const std::uint64_t free_down = matches[columns[column]] | falls_down;
      const std::uint64_t equal = matches[columns[column]] | (above >> 1U);
      const std::uint64_t free_across = (((equal & rises_down) + rises_down) ^ rises_down) | equal;
      std::uint64_t rises = falls_down | ~(free_across | rises_down);
      std::uint64_t falls = rises_down & free_across;
      changes[column] = ((rises >> last) & 1U) | (((falls >> last) & 1U) << 1U);
      rises = (rises << 1U) | (above & 1U);
      falls = (falls << 1U) | (above >> 1U);
      rises_down = falls | ~(free_down | rises);
      falls_down = rises & free_down;
    }
  }
  return rows.size() + std::ranges::count(changes, 1) - std::ranges::count(changes, 2);
}

}  // namespace etude::detail
