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
  LrDecay decay = LrDecay::none;
  std::int64_t warmup_num_steps = 1000;
  /// Where the decay ends.
  std::int64_t total_num_steps = 0;
  /// Rise with the logarithm of the step, or else in a line.
  bool log_warmup = true;
  /// The lowest and highest rates; the highest is by default the optimizer's.
  double warmup_min_lr = 0;
  std::optional<double> warmup_max_lr{};
  /// For the cosine, the first and last rates as shares of the optimizer's.
  double warmup_min_ratio = 0;
  double cos_min_ratio = 1e-4;
};

/// Gives each update the rate that it has under DeepSpeed, whose count lags: the first two updates have the lowest.
class DeepSpeedLr {
 public:
  explicit DeepSpeedLr(const DeepSpeedLrOptions& options = {});

  static Cadence cadence() { return Cadence::update; }

  double rate(double base, std::int64_t step) const;
  std::optional<std::int64_t> last_step(detail::Internal /*key*/) const {
    return options_.decay == LrDecay::none ? std::nullopt : std::optional(options_.total_num_steps);
  }

 private:
  DeepSpeedLrOptions options_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/detail/optim/deepspeed_lr_impl.hpp"
#endif
