// PyTorch's schedules that lower the rate epoch by epoch.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <vector>

#include "etude/core/fit_options.hpp"
#include "etude/core/scheduler.hpp"

namespace etude {
namespace detail {

/// From `start` at share 0 to `end` at share 1, along half a cosine.
double along_cosine(double start, double end, double share);

}  // namespace detail

/// Multiplies the optimizer's rate by `factor(k)`, where k counts the epochs, or the updates, that have been made.
class LambdaLr {
 public:
  /// `factor` is given the number of steps that have passed, from 0. Throws InputError for the cadence `metric`.
  explicit LambdaLr(std::function<double(std::int64_t)> factor, Cadence cadence = Cadence::epoch);

  /// What makes it step.
  Cadence cadence() const { return cadence_; }
  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const { return base * factor_(step - 1); }

 private:
  std::function<double(std::int64_t)> factor_;
  Cadence cadence_;
};

/// The options of StepLr.
struct StepLrOptions {
  /// The rate falls after every so many steps.
  std::int64_t step_size = 1;
  /// What it is multiplied by then.
  double gamma = 0.1;
  /// Whether a step is an update or an epoch.
  Cadence cadence = Cadence::epoch;
};

/// Multiplies the rate by `gamma` after every `step_size` epochs.
class StepLr : public LambdaLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit StepLr(const StepLrOptions& o);
};

/// The options of MultiStepLr.
struct MultiStepLrOptions {
  /// The steps after which the rate falls.
  std::vector<std::int64_t> milestones{};
  /// What it is multiplied by then.
  double gamma = 0.1;
  /// Whether a step is an update or an epoch.
  Cadence cadence = Cadence::epoch;
};

/// Multiplies the rate by `gamma` after each of the epochs in `milestones`.
class MultiStepLr : public LambdaLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit MultiStepLr(const MultiStepLrOptions& o);
};

/// The options of ExponentialLr.
struct ExponentialLrOptions {
  /// What the rate is multiplied by at each step.
  double gamma = 1;
  /// Whether a step is an update or an epoch.
  Cadence cadence = Cadence::epoch;
};

/// Multiplies the rate by `gamma` after each epoch.
class ExponentialLr : public StepLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit ExponentialLr(const ExponentialLrOptions& o) : StepLr({1, o.gamma, o.cadence}) {}
};

/// The options of CosineLr.
struct CosineLrOptions {
  /// The steps from the highest rate to the lowest.
  std::int64_t t_max = 0;
  /// The lowest rate.
  double eta_min = 0;
  /// Whether a step is an update or an epoch.
  Cadence cadence = Cadence::epoch;
};

/// Falls along a cosine to `eta_min` in `t_max` epochs, and then rises along it again, as CosineAnnealingLR does.
class CosineLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit CosineLr(const CosineLrOptions& options);

  /// What makes it step.
  Cadence cadence() const { return options_.cadence; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const;
  /// For the trainer alone.
  std::optional<std::int64_t> last_step(detail::Internal /*key*/) const { return options_.t_max; }

 private:
  CosineLrOptions options_;
};

/// The options of PlateauLr, with the defaults of ReduceLROnPlateau.
struct PlateauLrOptions {
  /// A validation metric: "loss", or the name of a stat.
  std::string metric = "loss";
  /// Which way it improves.
  Better better = Better::lower;
  /// What the rate is multiplied by when the patience runs out.
  double factor = 0.1;
  /// The epochs without an improvement that it waits for.
  std::int64_t patience = 10;
  /// What an improvement has to exceed.
  double threshold = 1e-4;
  /// Whether `threshold` is a share of the best value, or else an amount.
  bool relative = true;
  /// The epochs after a reduction that are not counted.
  std::int64_t cooldown = 0;
  /// The lowest rate.
  double min_lr = 0;
  /// A smaller cut is not made.
  double eps = 1e-8;
};

/// Multiplies the rate by `factor` after more than `patience` epochs without improvement.
class PlateauLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit PlateauLr(const PlateauLrOptions& options = {});

  /// What makes it step.
  static Cadence cadence() { return Cadence::metric; }
  /// The validation metric that it watches.
  std::string metric() const { return options_.metric; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t /*step*/) const;
  /// Takes that metric, at an epoch's end.
  void observe(double value);

  /// For the trainer alone.
  void restart(detail::Internal /*key*/) { record_ = {}; }
  /// For the trainer alone.
  bool forget_scores(detail::Internal /*key*/) {
    record_ = {.cuts = record_.cuts};
    return true;
  }

  /// The best value, the patience and the reductions, for a checkpoint.
  State save_state() const { return {.values = record_}; }
  /// Takes back what `save_state` gave.
  void load_state(const State& state) { record_ = state.values; }

 private:
  struct Record {
    bool has_best = false;
    double best = 0;
    std::int64_t waited = 0;
    std::int64_t cooling = 0;
    std::int64_t cuts = 0;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Record, has_best, best, waited, cooling, cuts)
  };

  PlateauLrOptions options_;
  Record record_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/decay_lr_impl.hpp"
#endif
