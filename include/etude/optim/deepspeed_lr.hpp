// DeepSpeed's warm-up schedules.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>

#include "etude/core/error.hpp"
#include "etude/core/scheduler.hpp"

namespace etude {

/// What follows the warm-up.
enum class LrDecay : std::uint8_t {
  none,    ///< WarmupLR
  linear,  ///< WarmupDecayLR
  cosine,  ///< WarmupCosineLR
};

/// The options of DeepSpeedLr, under DeepSpeed's names.
struct DeepSpeedLrOptions {
  /// What follows the warm-up.
  LrDecay decay = LrDecay::none;
  /// The updates of the warm-up.
  std::int64_t warmup_num_steps = 1000;
  /// Where the decay ends.
  std::int64_t total_num_steps = 0;
  /// Rise with the logarithm of the step, or else in a line.
  bool log_warmup = true;
  /// The first rate.
  double warmup_min_lr = 0;
  /// The highest rate; by default the optimizer's.
  std::optional<double> warmup_max_lr{};
  /// For the cosine, the first rate as a share of the optimizer's.
  double warmup_min_ratio = 0;
  /// For the cosine, the last rate in the same way.
  double cos_min_ratio = 1e-4;
};

/// Gives each update the rate that it has under DeepSpeed, whose count lags: the first two updates have the lowest.
class DeepSpeedLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit DeepSpeedLr(const DeepSpeedLrOptions& options = {});

  /// What makes it step.
  static Cadence cadence() { return Cadence::update; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const;
  /// For the trainer alone.
  std::optional<std::int64_t> last_step(detail::Internal /*key*/) const {
    return options_.decay == LrDecay::none ? std::nullopt : std::optional(options_.total_num_steps);
  }

 private:
  DeepSpeedLrOptions options_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/deepspeed_lr_impl.hpp"
#endif
