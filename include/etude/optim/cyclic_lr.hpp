// PyTorch's schedules that go up and down with the updates.
#pragma once

#include <optional>

#include "etude/optim/decay_lr.hpp"

namespace etude {

/// The options of CosineRestartsLr.
struct CosineRestartsLrOptions {
  /// The first period's length, and how many times as long each next one is.
  std::int64_t t_0 = 0;
  std::int64_t t_mult = 1;
  double eta_min = 0;
  Cadence cadence = Cadence::update;
};

/// Falls along a cosine in each period, as CosineAnnealingWarmRestarts does.
class CosineRestartsLr {
 public:
  explicit CosineRestartsLr(const CosineRestartsLrOptions& options);

  Cadence cadence() const { return options_.cadence; }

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
  double base_lr = 0;
  double max_lr = 0;
  std::int64_t step_size_up = 2000;
  /// By default the same as up.
  std::optional<std::int64_t> step_size_down{};
  CycleMode mode = CycleMode::triangular;
  double gamma = 1;
  /// The momentum falls as the rate rises.
  bool cycle_momentum = true;
  double base_momentum = 0.8;
  double max_momentum = 0.9;
};

/// Triangles between two rates, which take the place of the optimizer's (Smith, 2017).
class CyclicLr {
 public:
  explicit CyclicLr(const CyclicLrOptions& o);

  static Cadence cadence() { return Cadence::update; }
  double rate(double /*base*/, std::int64_t step) const;
  std::optional<double> momentum(std::int64_t step) const;

 private:
  double height(std::int64_t done) const;

  CyclicLrOptions options_;
  std::int64_t down_;
};

/// The options of OneCycleLr, with the defaults of OneCycleLR.
struct OneCycleLrOptions {
  double max_lr = 0;
  std::int64_t total_steps = 0;
  /// The share of the updates in which the rate rises.
  double pct_start = 0.3;
  /// Along cosines, or else lines.
  bool cosine = true;
  bool cycle_momentum = true;
  double base_momentum = 0.85;
  double max_momentum = 0.95;
  /// The first rate is `max_lr / div_factor`, and the last is that over `final_div_factor`.
  double div_factor = 25;
  double final_div_factor = 1e4;
  /// Fall to the first rate as fast as it rose, and only then to the last.
  bool three_phase = false;
};

/// One rise and one fall (Smith and Topin, 2019). Past `total_steps` it keeps its last values.
class OneCycleLr {
 public:
  explicit OneCycleLr(const OneCycleLrOptions& o);

  static Cadence cadence() { return Cadence::update; }

  double rate(double /*base*/, std::int64_t step) const;
  std::optional<double> momentum(std::int64_t step) const;
  std::optional<std::int64_t> last_step(detail::Internal /*key*/) const { return options_.total_steps; }

 private:
  double value(std::int64_t step, double first, double turn, double last) const;

  OneCycleLrOptions options_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/detail/optim/cyclic_lr_impl.hpp"
#endif
