// The power of two that batches' weights are divided by before backward.
#pragma once

#include <cmath>
#include <cstdint>

namespace etude::detail {

/// The division changes no bit in fp32, and keeps fp16 gradients in range. The reference comes from the first weight
/// seen. Under loss scaling it is chosen anew if later weights are far from the first.
struct ReferenceWeight {
  static double near(double weight) { return std::exp2(std::round(std::log2(weight))); }

  /// Takes the outcome of an update under loss scaling, whose batches had this mean weight, in the unit `used`.
  void observe(double mean_weight, double used, bool overflowed) {
    constexpr std::int64_t patience = 8;
    too_small = mean_weight > 0 && mean_weight < 0x1p-10 && used == value ? too_small + 1 : 0;
    if ((overflowed && std::isfinite(mean_weight) && mean_weight > 0x1p6) || too_small == patience) {
      next = near(mean_weight * used);
    }
  }

  /// Call between windows, at a point where all ranks have observed the same updates.
  void advance() {
    value = next > 0 ? next : value;
    next = 0;
  }

  /// 0 until a weight has been seen.
  double value = 0;
  double next = 0;
  /// The updates in a row whose weights were far below the reference.
  std::int64_t too_small = 0;
};

}  // namespace etude::detail
