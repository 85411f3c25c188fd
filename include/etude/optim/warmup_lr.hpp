// Learning-rate schedules that warm up.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "etude/core/error.hpp"
#include "etude/core/scheduler.hpp"

namespace etude {

/// Keeps the optimizer's own learning rate.
struct ConstantLr {
  /// What makes it step.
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
  explicit WarmupLr(const WarmupLrOptions& options);

  /// What makes it step.
  static Cadence cadence() { return Cadence::update; }
  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const;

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
  explicit LinearLr(const LinearLrOptions& options);

  /// What makes it step.
  static Cadence cadence() { return Cadence::update; }
  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const;
  /// For the trainer alone.
  std::optional<std::int64_t> last_step(detail::Internal /*key*/) const { return options_.total_steps; }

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
  explicit NoamLr(const NoamLrOptions& options = {});

  /// What makes it step.
  static Cadence cadence() { return Cadence::update; }
  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const { return shape_.rate(base / divisor_, step); }

 private:
  WarmupLr shape_;
  double divisor_;
};

/// The options of TriStageLr.
struct TriStageLrOptions {
  /// The length of the three stages together.
  std::int64_t max_update = 0;
  /// Their shares of it.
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
  explicit TriStageLr(const TriStageLrOptions& o);

  /// What makes it step.
  static Cadence cadence() { return Cadence::update; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const;
  /// For the trainer alone.
  std::optional<std::int64_t> last_step(detail::Internal /*key*/) const { return options_.max_update; }

 private:
  TriStageLrOptions options_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/warmup_lr_impl.hpp"
#endif
