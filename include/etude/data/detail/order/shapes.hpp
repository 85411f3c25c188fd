// Chooses the few lengths to which a data set's utterances are padded.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>
#include <vector>

namespace etude::detail {

/// At most `count` lengths, in rising order, that leave the least padding. `histogram` counts utterances by length.
/// They are multiples of 8, which suits subsampling and tensor cores; with very long utterances, of more.
inline std::vector<std::int64_t> best_lengths(const std::map<std::int64_t, std::int64_t>& histogram,
                                              std::size_t count) {
  constexpr std::int64_t most_candidates = 512;
  const std::int64_t step = 8 * (1 + (histogram.rbegin()->first / (8 * most_candidates)));
  std::vector<std::int64_t> tops{0};
  std::vector<double> up_to{0};  // how many utterances fit each top
  for (const auto& [length, utterances] : histogram) {
    if (const std::int64_t top = std::max(step, (length + step - 1) / step * step); top != tops.back()) {
      tops.push_back(top);
      up_to.push_back(up_to.back());
    }
    up_to.back() += static_cast<double>(utterances);
  }
  // After round k, best[i] is the cheapest choice of k lengths or fewer that ends with tops[i].
  struct Choice {
    double frames = std::numeric_limits<double>::infinity();
    std::vector<std::int64_t> lengths{};
  };
  std::vector<Choice> best(tops.size());
  best[0].frames = 0;
  for (std::size_t round = 0; round < count; ++round) {
    for (std::size_t i = tops.size() - 1; i > 0; --i) {
      for (std::size_t j = 0; j < i; ++j) {
        if (const double frames = best[j].frames + ((up_to[i] - up_to[j]) * static_cast<double>(tops[i]));
            frames < best[i].frames) {
          best[i] = {frames, best[j].lengths};
          best[i].lengths.push_back(tops[i]);
        }
      }
    }
  }
  return best.back().lengths;
}

}  // namespace etude::detail
