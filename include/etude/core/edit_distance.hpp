// The count behind word and character error rates.
#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <vector>

namespace etude {

/// The fewest insertions, deletions and substitutions that turn one sequence into the other.
template <class Sequence>
std::size_t edit_distance(const Sequence& from, const Sequence& to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const auto& item : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 0; j < to.size(); ++j) {
      const std::size_t substitution = diagonal + (item == to[j] ? 0 : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({substitution, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

}  // namespace etude
