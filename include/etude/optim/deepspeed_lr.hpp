// DeepSpeed's warm-up schedules.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "etude/core/scheduler.hpp"
#include "etude/optim/detail/cosine.hpp"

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

/// Gives each update the rate that it has under DeepSpeed, whose count lags: the first two updates have the lowest
/// rate.
class DeepSpeedLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit DeepSpeedLr(const DeepSpeedLrOptions& options = {}) : options_(options) {
    detail::require_option(options.warmup_num_steps >= 0, "warmup_num_steps", options.warmup_num_steps, "0 or more");
    options_.warmup_num_steps = std::max<std::int64_t>(2, options.warmup_num_steps);
    detail::require_option(options.decay == LrDecay::none || options.total_num_steps > options_.warmup_num_steps,
                           "total_num_steps", options.total_num_steps, "more than warmup_num_steps");
  }

  /// When the schedule moves on.
  static Cadence cadence() { return Cadence::update; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const {
    const auto count = static_cast<double>(std::max<std::int64_t>(step - 2, 0));
    const auto warmup = static_cast<double>(options_.warmup_num_steps);
    const auto span = static_cast<double>(options_.total_num_steps) - warmup;
    const double rise = options_.log_warmup ? std::log(count + 1) / std::log(warmup) : count / warmup;
    if (options_.decay == LrDecay::cosine && step == 1) {
      return 0;  // whatever warmup_min_ratio is
    }
    if (options_.decay == LrDecay::cosine) {
      const double fallen = std::min(1.0, (count - warmup + 1) / span);
      return base * (count < warmup ? std::lerp(options_.warmup_min_ratio, 1.0, rise)
                                    : detail::along_cosine(1, options_.cos_min_ratio, fallen));
    }
    const double after = options_.decay == LrDecay::linear ? std::max(0.0, 1 - ((count - warmup) / span)) : 1;
    return std::lerp(options_.warmup_min_lr, options_.warmup_max_lr.value_or(base), count < warmup ? rise : after);
  }

  /// The step at which the rate stops falling.
  std::optional<std::int64_t> last_step() const {
    return options_.decay == LrDecay::none ? std::nullopt : std::optional(options_.total_num_steps);
  }

 private:
  DeepSpeedLrOptions options_;
};

}  // namespace etude
