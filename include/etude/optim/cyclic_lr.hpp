// PyTorch's schedules that go up and down with the updates.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "etude/optim/decay_lr.hpp"

namespace etude {

/// The options of CosineRestartsLr.
struct CosineRestartsLrOptions {
  /// The first period's length.
  std::int64_t t_0 = 0;
  /// How many times as long each next period is.
  std::int64_t t_mult = 1;
  /// The lowest rate.
  double eta_min = 0;
  /// Whether a step is an update or an epoch.
  Cadence cadence = Cadence::update;
};

/// Falls along a cosine in each period, as CosineAnnealingWarmRestarts does.
class CosineRestartsLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit CosineRestartsLr(const CosineRestartsLrOptions& options) : options_(options) {
    detail::require_option(options.t_0 >= 1, "T_0", options.t_0, "at least 1");
    detail::require_option(options.t_mult >= 1, "T_mult", options.t_mult, "at least 1");
  }

  /// When the schedule moves on.
  Cadence cadence() const { return options_.cadence; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const {
    auto period = static_cast<double>(options_.t_0);
    auto place = static_cast<double>(options_.t_mult == 1 ? (step - 1) % options_.t_0 : step - 1);
    while (place >= period) {
      place -= period;
      period *= static_cast<double>(options_.t_mult);
    }
    return detail::along_cosine(base, options_.eta_min, place / period);
  }

 private:
  CosineRestartsLrOptions options_;
};

/// How the height of CyclicLr's triangles changes.
enum class CycleMode : std::uint8_t {
  triangular,   ///< the height stays the same
  triangular2,  ///< the height halves with each cycle
  exp_range,    ///< the height is multiplied by `gamma` with each update
};

/// The options of CyclicLr, with the defaults of CyclicLR.
struct CyclicLrOptions {
  /// The lowest rate.
  double base_lr = 0;
  /// The highest rate.
  double max_lr = 0;
  /// The updates in a cycle's rising half.
  std::int64_t step_size_up = 2000;
  /// By default the same as up.
  std::optional<std::int64_t> step_size_down{};
  /// How the height changes from cycle to cycle.
  CycleMode mode = CycleMode::triangular;
  /// For `exp_range`: the factor by which the height is multiplied at each update.
  double gamma = 1;
  /// The momentum falls as the rate rises.
  bool cycle_momentum = true;
  /// The momentum at the highest rate.
  double base_momentum = 0.8;
  /// The momentum at the lowest rate.
  double max_momentum = 0.9;
};

/// Triangles between two rates, which take the place of the optimizer's (Smith, 2017).
class CyclicLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit CyclicLr(const CyclicLrOptions& o) : options_(o), down_(o.step_size_down.value_or(o.step_size_up)) {
    detail::require_option(o.max_lr > 0, "max_lr", o.max_lr, "positive");
    detail::require_option(o.step_size_up >= 1, "step_size_up", o.step_size_up, "at least 1");
    detail::require_option(down_ >= 0, "step_size_down", down_, "0 or more");
  }

  /// When the schedule moves on.
  static Cadence cadence() { return Cadence::update; }
  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double /*base*/, std::int64_t step) const {
    return std::lerp(options_.base_lr, options_.max_lr, height(step - 1));
  }

  /// The momentum for a step, if `cycle_momentum` is on.
  std::optional<double> momentum(std::int64_t step) const {
    return options_.cycle_momentum
               ? std::optional(std::lerp(options_.max_momentum, options_.base_momentum, height(step - 1)))
               : std::nullopt;
  }

 private:
  double height(std::int64_t done) const {
    const auto [cycle, place] = std::div(done, options_.step_size_up + down_);
    const auto up = static_cast<double>(options_.step_size_up);
    const auto now = static_cast<double>(place);
    const double triangle = now <= up ? now / up : 1 - ((now - up) / static_cast<double>(down_));
    if (options_.mode == CycleMode::exp_range) {
      return triangle * std::pow(options_.gamma, done);
    }
    return options_.mode == CycleMode::triangular2 ? triangle * std::pow(0.5, cycle) : triangle;
  }

  CyclicLrOptions options_;
  std::int64_t down_;
};

/// The options of OneCycleLr, with the defaults of OneCycleLR.
struct OneCycleLrOptions {
  /// The highest rate.
  double max_lr = 0;
  /// The updates in the cycle.
  std::int64_t total_steps = 0;
  /// The share of the updates in which the rate rises.
  double pct_start = 0.3;
  /// Along cosines, or else lines.
  bool cosine = true;
  /// The momentum falls as the rate rises.
  bool cycle_momentum = true;
  /// The momentum at the highest rate.
  double base_momentum = 0.85;
  /// The momentum at the start and at the end.
  double max_momentum = 0.95;
  /// The first rate is `max_lr` divided by this.
  double div_factor = 25;
  /// The last rate is the first divided by this.
  double final_div_factor = 1e4;
  /// Fall to the first rate as fast as the rate rose, and only then to the last rate.
  bool three_phase = false;
};

/// One rise and one fall (Smith and Topin, 2019). Past `total_steps` it keeps its last values.
class OneCycleLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit OneCycleLr(const OneCycleLrOptions& o) : options_(o) {
    detail::require_option(o.max_lr > 0, "max_lr", o.max_lr, "positive");
    detail::require_option(o.total_steps >= 1, "total_steps", o.total_steps, "at least 1");
    detail::require_option(o.pct_start >= 0 && o.pct_start <= 1, "pct_start", o.pct_start, "from 0 to 1");
    detail::require_option(o.div_factor > 0, "div_factor", o.div_factor, "positive");
    detail::require_option(o.final_div_factor > 0, "final_div_factor", o.final_div_factor, "positive");
  }

  /// When the schedule moves on.
  static Cadence cadence() { return Cadence::update; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double /*base*/, std::int64_t step) const {
    const double first = options_.max_lr / options_.div_factor;
    return value(step, first, options_.max_lr, first / options_.final_div_factor);
  }

  /// The momentum for a step, if `cycle_momentum` is on.
  std::optional<double> momentum(std::int64_t step) const {
    const double high = options_.max_momentum;
    return options_.cycle_momentum ? std::optional(value(step, high, options_.base_momentum, high)) : std::nullopt;
  }

  /// The step at which the rate stops falling.
  std::optional<std::int64_t> last_step() const { return options_.total_steps; }

 private:
  double value(std::int64_t step, double first, double turn, double last) const {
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

  OneCycleLrOptions options_;
};

}  // namespace etude
