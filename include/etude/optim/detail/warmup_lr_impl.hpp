// The definitions for etude/optim/warmup_lr.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "etude/optim/warmup_lr.hpp"

namespace etude {

ETUDE_INLINE WarmupLr::WarmupLr(const WarmupLrOptions& options) : options_(options) {
  detail::require_option(options.warmup_steps >= 1, "warmup_steps", options.warmup_steps, "at least 1");
}

ETUDE_INLINE double WarmupLr::rate(double base, std::int64_t step) const {
  const double share = static_cast<double>(step) / static_cast<double>(options_.warmup_steps);
  return base * std::min(share, 1 / std::sqrt(share));
}

ETUDE_INLINE LinearLr::LinearLr(const LinearLrOptions& options) : options_(options) {
  detail::require_option(options.warmup_steps >= 0, "warmup_steps", options.warmup_steps, "0 or more");
  detail::require_option(options.total_steps > options.warmup_steps, "total_steps", options.total_steps,
                         "more than warmup_steps");
  detail::require_option(options.min_lr_ratio >= 0 && options.min_lr_ratio <= 1, "min_lr_ratio", options.min_lr_ratio,
                         "from 0 to 1");
}

ETUDE_INLINE double LinearLr::rate(double base, std::int64_t step) const {
  if (step < options_.warmup_steps) {
    return base * static_cast<double>(step) / static_cast<double>(options_.warmup_steps);
  }
  const auto left = static_cast<double>(options_.total_steps - step);
  const auto span = static_cast<double>(options_.total_steps - options_.warmup_steps);
  return base * std::max(options_.min_lr_ratio, left / span);
}

ETUDE_INLINE NoamLr::NoamLr(const NoamLrOptions& options)
    : shape_({options.warmup_steps}),
      divisor_(std::sqrt(options.model_size * static_cast<double>(options.warmup_steps))) {
  detail::require_option(options.model_size > 0, "model_size", options.model_size, "positive");
}

ETUDE_INLINE TriStageLr::TriStageLr(const TriStageLrOptions& o) : options_(o) {
  detail::require_option(o.max_update >= 1, "max_update", o.max_update,
                         "the number of updates to spread the stages over");
  const auto [rise, hold, fall] = o.phase_ratio;
  detail::require_option(std::ranges::min(o.phase_ratio) >= 0 && std::abs(rise + hold + fall - 1) < 1e-9, "phase_ratio",
                         detail::concat(rise, ", ", hold, ", ", fall), "three shares that add up to 1");
  detail::require_option(o.init_lr_scale >= 0, "init_lr_scale", o.init_lr_scale, "0 or more");
  detail::require_option(o.final_lr_scale > 0, "final_lr_scale", o.final_lr_scale, "positive");
}

ETUDE_INLINE double TriStageLr::rate(double base, std::int64_t step) const {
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

}  // namespace etude
