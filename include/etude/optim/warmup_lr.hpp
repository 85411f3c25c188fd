// Learning-rate schedules that warm up.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "etude/core/scheduler.hpp"

namespace etude {

/// Keeps the optimizer's own learning rate.
struct ConstantLr {
  /// When the schedule moves on.
  static Cadence cadence() { return Cadence::update; }
  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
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
  /// Throws InputError for an option that is out of range.
  explicit WarmupLr(const WarmupLrOptions& options) : options_(options) {
    detail::require_option(options.warmup_steps >= 1, "warmup_steps", options.warmup_steps, "at least 1");
  }

  /// When the schedule moves on.
  static Cadence cadence() { return Cadence::update; }
  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const {
    const double share = static_cast<double>(step) / static_cast<double>(options_.warmup_steps);
    return base * std::min(share, 1 / std::sqrt(share));
  }

  /// The step at which the warm-up ends.
  std::optional<std::int64_t> peak_step() const { return options_.warmup_steps; }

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
  /// Throws InputError for an option that is out of range.
  explicit LinearLr(const LinearLrOptions& options) : options_(options) {
    detail::require_option(options.warmup_steps >= 0, "warmup_steps", options.warmup_steps, "0 or more");
    detail::require_option(options.total_steps > options.warmup_steps, "total_steps", options.total_steps,
                           "more than warmup_steps");
    detail::require_option(options.min_lr_ratio >= 0 && options.min_lr_ratio <= 1, "min_lr_ratio", options.min_lr_ratio,
                           "from 0 to 1");
  }

  /// When the schedule moves on.
  static Cadence cadence() { return Cadence::update; }
  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const {
    if (step < options_.warmup_steps) {
      return base * static_cast<double>(step) / static_cast<double>(options_.warmup_steps);
    }
    const auto left = static_cast<double>(options_.total_steps - step);
    const auto span = static_cast<double>(options_.total_steps - options_.warmup_steps);
    return base * std::max(options_.min_lr_ratio, left / span);
  }

  /// The step at which the warm-up ends.
  std::optional<std::int64_t> peak_step() const { return options_.warmup_steps; }
  /// The step at which the rate stops falling.
  std::optional<std::int64_t> last_step() const { return options_.total_steps; }

 private:
  LinearLrOptions options_;
};

/// The options of NoamLr.
struct NoamLrOptions {
  /// The model's width.
  double model_size = 320;
  /// The updates until the highest rate.
  std::int64_t warmup_steps = 25000;
};

/// WarmupLr, with its peak divided by sqrt(model_size x warmup_steps) (Vaswani et al., 2017).
class NoamLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit NoamLr(const NoamLrOptions& options = {})
      : shape_({options.warmup_steps}),
        divisor_(std::sqrt(options.model_size * static_cast<double>(options.warmup_steps))) {
    detail::require_option(options.model_size > 0, "model_size", options.model_size, "positive");
  }

  /// When the schedule moves on.
  static Cadence cadence() { return Cadence::update; }
  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const { return shape_.rate(base / divisor_, step); }
  /// The step at which the warm-up ends.
  std::optional<std::int64_t> peak_step() const { return shape_.peak_step(); }

 private:
  WarmupLr shape_;
  double divisor_;
};

/// The options of TriStageLr.
struct TriStageLrOptions {
  /// The length of the three stages together.
  std::int64_t max_update = 0;
  /// Each stage's share of `max_update`.
  std::array<double, 3> phase_ratio = {0.1, 0.4, 0.5};
  /// The first rate, as a share of the optimizer's.
  double init_lr_scale = 0.01;
  /// The last rate, in the same way.
  double final_lr_scale = 0.01;
};

/// Rises in a line, holds, and falls exponentially.
class TriStageLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit TriStageLr(const TriStageLrOptions& o) : options_(o) {
    detail::require_option(o.max_update >= 1, "max_update", o.max_update,
                           "the number of updates to spread the stages over");
    const auto [rise, hold, fall] = o.phase_ratio;
    detail::require_option(std::ranges::min(o.phase_ratio) >= 0 && std::abs(rise + hold + fall - 1) < 1e-9,
                           "phase_ratio", detail::concat(rise, ", ", hold, ", ", fall),
                           "three shares that add up to 1");
    detail::require_option(o.init_lr_scale >= 0, "init_lr_scale", o.init_lr_scale, "0 or more");
    detail::require_option(o.final_lr_scale > 0, "final_lr_scale", o.final_lr_scale, "positive");
  }

  /// When the schedule moves on.
  static Cadence cadence() { return Cadence::update; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const {
    const auto length = [&](std::size_t stage) {
      return std::floor(static_cast<double>(options_.max_update) * options_.phase_ratio[stage]);
    };
    const auto now = static_cast<double>(step);
    if (now < length(0)) {
      return base * std::lerp(options_.init_lr_scale, 1.0, now / length(0));
    }
    const double fallen = (now - length(0) - length(1)) / std::max(length(2), 1.0);
    return base * std::pow(options_.final_lr_scale, std::clamp(fallen, 0.0, 1.0));
  }

  /// The step at which the rate stops falling.
  std::optional<std::int64_t> last_step() const { return options_.max_update; }

 private:
  TriStageLrOptions options_;
};

}  // namespace etude
