// Learning-rate schedules that move with each update.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "etude/core/error.hpp"
#include "etude/core/scheduler.hpp"

namespace etude {

/// Keeps the optimizer's own learning rate.
struct ConstantLr {
  static Cadence cadence() { return Cadence::update; }
  static double rate(double base, std::int64_t /*step*/) { return base; }
};

/// The options of WarmupLr.
struct WarmupLrOptions {
  /// The update at which the rate peaks.
  std::int64_t warmup_steps = 25000;
};

/// Rises in a line to the optimizer's rate, then falls as the inverse square root of the update's number.
class WarmupLr {
 public:
  WarmupLr() = default;
  explicit WarmupLr(const WarmupLrOptions& options) : options_(options) {
    detail::require_option(options.warmup_steps >= 1, "warmup_steps", options.warmup_steps, "at least 1");
  }

  static Cadence cadence() { return Cadence::update; }
  double rate(double base, std::int64_t step) const {
    const double share = static_cast<double>(step) / static_cast<double>(options_.warmup_steps);
    return base * std::min(share, 1 / std::sqrt(share));
  }

 private:
  WarmupLrOptions options_;
};

/// The options of LinearLr.
struct LinearLrOptions {
  /// The update at which the rate peaks.
  std::int64_t warmup_steps = 25000;
  /// The update at which the falling line reaches zero.
  std::int64_t total_steps = 500000;
  /// The share of the peak below which the rate does not fall.
  double min_lr_ratio = 0;
};

/// Rises in a line to the optimizer's rate, then falls in a line.
class LinearLr {
 public:
  LinearLr() = default;
  explicit LinearLr(const LinearLrOptions& options) : options_(options) {
    detail::require_option(options.warmup_steps >= 0, "warmup_steps", options.warmup_steps, "0 or more");
    detail::require_option(options.total_steps > options.warmup_steps, "total_steps", options.total_steps,
                           "more than warmup_steps");
    detail::require_option(options.min_lr_ratio >= 0 && options.min_lr_ratio <= 1, "min_lr_ratio", options.min_lr_ratio,
                           "from 0 to 1");
  }

  static Cadence cadence() { return Cadence::update; }
  double rate(double base, std::int64_t step) const {
    if (step < options_.warmup_steps) {
      return base * static_cast<double>(step) / static_cast<double>(options_.warmup_steps);
    }
    const auto left = static_cast<double>(options_.total_steps - step);
    const auto span = static_cast<double>(options_.total_steps - options_.warmup_steps);
    return base * std::max(options_.min_lr_ratio, left / span);
  }

 private:
  LinearLrOptions options_;
};

}  // namespace etude
