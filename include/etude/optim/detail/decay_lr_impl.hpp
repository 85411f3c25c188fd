// The definitions for etude/optim/decay_lr.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <vector>

#include "etude/optim/decay_lr.hpp"

namespace etude {

namespace detail {

ETUDE_INLINE double along_cosine(double start, double end, double share) {
  return std::lerp(end, start, (1 + std::cos(std::numbers::pi * share)) / 2);
}

}  // namespace detail

ETUDE_INLINE LambdaLr::LambdaLr(std::function<double(std::int64_t)> factor, Cadence cadence)
    : factor_(std::move(factor)), cadence_(cadence) {
  detail::require_option(cadence != Cadence::metric, "cadence", "metric", "update or epoch");
}

ETUDE_INLINE StepLr::StepLr(const StepLrOptions& o)
    : LambdaLr([o](std::int64_t k) { return std::pow(o.gamma, k / o.step_size); }, o.cadence) {
  detail::require_option(o.step_size >= 1, "step_size", o.step_size, "at least 1");
}

ETUDE_INLINE MultiStepLr::MultiStepLr(const MultiStepLrOptions& o)
    : LambdaLr(
          [o](std::int64_t k) {
            return std::pow(o.gamma, std::ranges::count_if(o.milestones, [k](auto at) { return at <= k; }));
          },
          o.cadence) {}

ETUDE_INLINE CosineLr::CosineLr(const CosineLrOptions& options) : options_(options) {
  detail::require_option(options.t_max >= 1, "T_max", options.t_max, "at least 1");
}

ETUDE_INLINE double CosineLr::rate(double base, std::int64_t step) const {
  return detail::along_cosine(base, options_.eta_min,
                              static_cast<double>(step - 1) / static_cast<double>(options_.t_max));
}

ETUDE_INLINE PlateauLr::PlateauLr(const PlateauLrOptions& options) : options_(options) {
  detail::require_option(options.factor > 0 && options.factor < 1, "factor", options.factor, "between 0 and 1");
  detail::require_option(options.patience >= 0, "patience", options.patience, "0 or more");
  detail::require_option(options.cooldown >= 0, "cooldown", options.cooldown, "0 or more");
}

ETUDE_INLINE double PlateauLr::rate(double base, std::int64_t /*step*/) const {
  for (std::int64_t cut = 0; cut < record_.cuts; ++cut) {
    const double lower = std::max(base * options_.factor, options_.min_lr);
    base = base - lower > options_.eps ? lower : base;
  }
  return base;
}

ETUDE_INLINE void PlateauLr::observe(double value) {
  const double sign = options_.better == Better::higher ? 1 : -1;
  const double margin = options_.threshold * (options_.relative ? record_.best : 1);
  const bool improved = record_.has_best ? sign * (value - record_.best) > margin : std::isfinite(value);
  record_.best = improved ? value : record_.best;
  record_.has_best = record_.has_best || improved;
  record_.waited = improved || record_.cooling > 0 ? 0 : record_.waited + 1;
  record_.cooling = std::max<std::int64_t>(record_.cooling - 1, 0);
  if (record_.waited > options_.patience) {
    ++record_.cuts;
    record_.waited = 0;
    record_.cooling = options_.cooldown;
  }
}

}  // namespace etude
