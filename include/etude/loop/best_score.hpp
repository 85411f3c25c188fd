// Follows a run's best validation.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "etude/core/report.hpp"

namespace etude::detail {

/// Starts from `wanted` if the score was kept for another metric, or by a version that kept none.
inline void watch_best(BestScore& best, const BestScore& wanted) {
  if (best.metric != wanted.metric || best.better != wanted.better || !best.value) {
    best = wanted;
  }
}

/// Takes a validation's combined metrics, and marks the report of the set that has the metric. Of two equal scores the
/// newer wins, as among checkpoints.
inline void observe_best(BestScore& best, const Metrics& metrics, std::vector<Report>& sets) {
  const auto found = metrics.find(best.metric);
  if (found == metrics.end()) {
    return;
  }
  const double value = found->second;
  best.is_new = std::isfinite(value) &&
                (!best.value || (best.better == Better::lower ? value <= *best.value : value >= *best.value));
  if (best.is_new) {
    best.value = value;
  }
  const auto own =
      std::ranges::find_if(sets, [&](const Report& set) { return best.metric.starts_with(set.name + "/"); });
  (own != sets.end() ? *own : sets.front()).best = best;
}

}  // namespace etude::detail
