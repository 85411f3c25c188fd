// PyTorch's schedules that go up and down with the updates.
#pragma once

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
  explicit CosineRestartsLr(const CosineRestartsLrOptions& options);

  /// What makes it step.
  Cadence cadence() const { return options_.cadence; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const;

 private:
  CosineRestartsLrOptions options_;
};

/// How the height of CyclicLr's triangles changes.
enum class CycleMode : std::uint8_t {
  triangular,   ///< it does not
  triangular2,  ///< it halves with each cycle
  exp_range,    ///< it is multiplied by `gamma` with each update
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
  /// For `exp_range`: what the height is multiplied by at each update.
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
  explicit CyclicLr(const CyclicLrOptions& o);

  /// What makes it step.
  static Cadence cadence() { return Cadence::update; }
  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double /*base*/, std::int64_t step) const;
  /// The momentum for that step, if it sets one.
  std::optional<double> momentum(std::int64_t step) const;

 private:
  double height(std::int64_t done) const;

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
  /// Fall to the first rate as fast as it rose, and only then to the last.
  bool three_phase = false;
};

/// One rise and one fall (Smith and Topin, 2019). Past `total_steps` it keeps its last values.
class OneCycleLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit OneCycleLr(const OneCycleLrOptions& o);

  /// What makes it step.
  static Cadence cadence() { return Cadence::update; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double /*base*/, std::int64_t step) const;
  /// The momentum for that step, if it sets one.
  std::optional<double> momentum(std::int64_t step) const;
  /// For the trainer alone.
  std::optional<std::int64_t> last_step(detail::Internal /*key*/) const { return options_.total_steps; }

 private:
  double value(std::int64_t step, double first, double turn, double last) const;

  OneCycleLrOptions options_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/cyclic_lr_impl.hpp"
#endif
