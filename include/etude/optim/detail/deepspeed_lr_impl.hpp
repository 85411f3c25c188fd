// The definitions for etude/optim/deepspeed_lr.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>

#include "etude/optim/deepspeed_lr.hpp"

namespace etude {

ETUDE_INLINE DeepSpeedLr::DeepSpeedLr(const DeepSpeedLrOptions& options) : options_(options) {
  detail::require_option(options.warmup_num_steps >= 0, "warmup_num_steps", options.warmup_num_steps, "0 or more");
  options_.warmup_num_steps = std::max<std::int64_t>(2, options.warmup_num_steps);
  detail::require_option(options.decay == LrDecay::none || options.total_num_steps > options_.warmup_num_steps,
                         "total_num_steps", options.total_num_steps, "more than warmup_num_steps");
}

ETUDE_INLINE double DeepSpeedLr::rate(double base, std::int64_t step) const {
  const auto count = static_cast<double>(std::max<std::int64_t>(step - 2, 0));
  const auto warmup = static_cast<double>(options_.warmup_num_steps);
  const auto span = static_cast<double>(options_.total_num_steps) - warmup;
  const double rise = options_.log_warmup ? std::log(count + 1) / std::log(warmup) : count / warmup;
  if (options_.decay == LrDecay::cosine && step == 1) {
    return 0;  // whatever warmup_min_ratio is
  }
  if (options_.decay == LrDecay::cosine) {
    const double fall = (1 + std::cos(std::numbers::pi * std::min(1.0, (count - warmup + 1) / span))) / 2;
    return base * (count < warmup ? std::lerp(options_.warmup_min_ratio, 1.0, rise)
                                  : std::lerp(options_.cos_min_ratio, 1.0, fall));
  }
  const double after = options_.decay == LrDecay::linear ? std::max(0.0, 1 - ((count - warmup) / span)) : 1;
  return std::lerp(options_.warmup_min_lr, options_.warmup_max_lr.value_or(base), count < warmup ? rise : after);
}

}  // namespace etude
