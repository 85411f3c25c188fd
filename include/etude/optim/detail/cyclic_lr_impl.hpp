// The definitions for etude/optim/cyclic_lr.hpp.
#pragma once

#include <optional>

#include "etude/optim/cyclic_lr.hpp"

namespace etude {

ETUDE_INLINE CosineRestartsLr::CosineRestartsLr(const CosineRestartsLrOptions& options) : options_(options) {
  detail::require_option(options.t_0 >= 1, "T_0", options.t_0, "at least 1");
  detail::require_option(options.t_mult >= 1, "T_mult", options.t_mult, "at least 1");
}

ETUDE_INLINE double CosineRestartsLr::rate(double base, std::int64_t step) const {
  auto period = static_cast<double>(options_.t_0);
  auto place = static_cast<double>(options_.t_mult == 1 ? (step - 1) % options_.t_0 : step - 1);
  while (place >= period) {
    place -= period;
    period *= static_cast<double>(options_.t_mult);
  }
  return detail::along_cosine(base, options_.eta_min, place / period);
}

ETUDE_INLINE CyclicLr::CyclicLr(const CyclicLrOptions& o)
    : options_(o), down_(o.step_size_down.value_or(o.step_size_up)) {
  detail::require_option(o.max_lr > 0, "max_lr", o.max_lr, "positive");
  detail::require_option(o.step_size_up >= 1, "step_size_up", o.step_size_up, "at least 1");
  detail::require_option(down_ >= 0, "step_size_down", down_, "0 or more");
}

ETUDE_INLINE double CyclicLr::rate(double /*base*/, std::int64_t step) const {
  return std::lerp(options_.base_lr, options_.max_lr, height(step - 1));
}

ETUDE_INLINE std::optional<double> CyclicLr::momentum(std::int64_t step) const {
  return options_.cycle_momentum
             ? std::optional(std::lerp(options_.max_momentum, options_.base_momentum, height(step - 1)))
             : std::nullopt;
}

ETUDE_INLINE double CyclicLr::height(std::int64_t done) const {
  const auto [cycle, place] = std::div(done, options_.step_size_up + down_);
  const auto up = static_cast<double>(options_.step_size_up);
  const auto now = static_cast<double>(place);
  const double triangle = now <= up ? now / up : 1 - ((now - up) / static_cast<double>(down_));
  if (options_.mode == CycleMode::exp_range) {
    return triangle * std::pow(options_.gamma, done);
  }
  return options_.mode == CycleMode::triangular2 ? triangle * std::pow(0.5, cycle) : triangle;
}

ETUDE_INLINE OneCycleLr::OneCycleLr(const OneCycleLrOptions& o) : options_(o) {
  detail::require_option(o.max_lr > 0, "max_lr", o.max_lr, "positive");
  detail::require_option(o.total_steps >= 1, "total_steps", o.total_steps, "at least 1");
  detail::require_option(o.pct_start >= 0 && o.pct_start <= 1, "pct_start", o.pct_start, "from 0 to 1");
  detail::require_option(o.div_factor > 0, "div_factor", o.div_factor, "positive");
  detail::require_option(o.final_div_factor > 0, "final_div_factor", o.final_div_factor, "positive");
}

ETUDE_INLINE double OneCycleLr::rate(double /*base*/, std::int64_t step) const {
  const double first = options_.max_lr / options_.div_factor;
  return value(step, first, options_.max_lr, first / options_.final_div_factor);
}

ETUDE_INLINE std::optional<double> OneCycleLr::momentum(std::int64_t step) const {
  const double high = options_.max_momentum;
  return options_.cycle_momentum ? std::optional(value(step, high, options_.base_momentum, high)) : std::nullopt;
}

ETUDE_INLINE double OneCycleLr::value(std::int64_t step, double first, double turn, double last) const {
  const auto now = static_cast<double>(std::min(step, options_.total_steps) - 1);
  const auto end = static_cast<double>(options_.total_steps - 1);
  const double top = (options_.pct_start * (end + 1)) - 1;
  const auto between = [&](double from, double to, double begins, double ends) {
    const double share = ends > begins ? (now - begins) / (ends - begins) : 1;
    return options_.cosine ? detail::along_cosine(from, to, share) : std::lerp(from, to, share);
  };
  if (now <= top) {
    return between(first, turn, 0, top);
  }
  if (!options_.three_phase) {
    return between(turn, last, top, end);
  }
  return now <= 2 * top ? between(turn, first, top, 2 * top) : between(first, last, 2 * top, end);
}

}  // namespace etude
