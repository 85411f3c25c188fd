// PyTorch's schedules that lower the rate epoch by epoch.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "etude/core/fit_options.hpp"
#include "etude/core/scheduler.hpp"
#include "etude/optim/detail/cosine.hpp"

namespace etude {

/// Multiplies the optimizer's rate by `factor(k)`, where k counts the epochs, or the updates, that have been made.
class LambdaLr {
 public:
  /// `factor` is given the number of steps that have passed, from 0. Throws InputError for the cadence `metric`.
  explicit LambdaLr(std::function<double(std::int64_t)> factor, Cadence cadence = Cadence::epoch)
      : factor_(std::move(factor)), cadence_(cadence) {
    detail::require_option(cadence != Cadence::metric, "cadence", "metric", "update or epoch");
  }

  /// When the schedule moves on.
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
  /// The factor by which the rate is multiplied when it falls.
  double gamma = 0.1;
  /// Whether a step is an update or an epoch.
  Cadence cadence = Cadence::epoch;
};

/// Multiplies the rate by `gamma` after every `step_size` epochs.
class StepLr : public LambdaLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit StepLr(const StepLrOptions& o)
      : LambdaLr([o](std::int64_t k) { return std::pow(o.gamma, k / o.step_size); }, o.cadence) {
    detail::require_option(o.step_size >= 1, "step_size", o.step_size, "at least 1");
  }
};

/// The options of MultiStepLr.
struct MultiStepLrOptions {
  /// The steps after which the rate falls.
  std::vector<std::int64_t> milestones{};
  /// The factor by which the rate is multiplied when it falls.
  double gamma = 0.1;
  /// Whether a step is an update or an epoch.
  Cadence cadence = Cadence::epoch;
};

/// Multiplies the rate by `gamma` after each of the epochs in `milestones`.
class MultiStepLr : public LambdaLr {
 public:
  /// Throws InputError for an option that is out of range.
  explicit MultiStepLr(const MultiStepLrOptions& o)
      : LambdaLr(
            [o](std::int64_t k) {
              return std::pow(o.gamma, std::ranges::count_if(o.milestones, [k](auto at) { return at <= k; }));
            },
            o.cadence) {}
};

/// The options of ExponentialLr.
struct ExponentialLrOptions {
  /// The factor by which the rate is multiplied at each step.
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
  explicit CosineLr(const CosineLrOptions& options) : options_(options) {
    detail::require_option(options.t_max >= 1, "T_max", options.t_max, "at least 1");
  }

  /// When the schedule moves on.
  Cadence cadence() const { return options_.cadence; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const {
    return detail::along_cosine(base, options_.eta_min,
                                static_cast<double>(step - 1) / static_cast<double>(options_.t_max));
  }

  /// The step at which the rate stops falling.
  std::optional<std::int64_t> last_step() const { return options_.t_max; }

 private:
  CosineLrOptions options_;
};

/// The options of PlateauLr, with the defaults of ReduceLROnPlateau.
struct PlateauLrOptions {
  /// A validation metric: "loss", or the name of a stat.
  std::string metric = "loss";
  /// Which way the metric improves.
  Better better = Better::lower;
  /// The factor by which the rate is multiplied when the patience runs out.
  double factor = 0.1;
  /// The epochs without an improvement before the rate falls.
  std::int64_t patience = 10;
  /// The margin that an improvement has to exceed.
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
  explicit PlateauLr(const PlateauLrOptions& options = {}) : options_(options) {
    detail::require_option(options.factor > 0 && options.factor < 1, "factor", options.factor, "between 0 and 1");
    detail::require_option(options.patience >= 0, "patience", options.patience, "0 or more");
    detail::require_option(options.cooldown >= 0, "cooldown", options.cooldown, "0 or more");
  }

  /// When the schedule moves on.
  static Cadence cadence() { return Cadence::metric; }
  /// The validation metric that the scheduler watches.
  std::string metric() const { return options_.metric; }

  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t /*step*/) const {
    for (std::int64_t cut = 0; cut < record_.cuts; ++cut) {
      const double lower = std::max(base * options_.factor, options_.min_lr);
      base = base - lower > options_.eps ? lower : base;
    }
    return base;
  }

  /// Takes the metric's value, at an epoch's end.
  void observe(double value) {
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

  /// Forgets the scores and the reductions, at the start of a run.
  void restart() { record_ = {}; }
  /// Forgets the scores, and keeps the reductions made so far.
  void forget_scores() { record_ = {.cuts = record_.cuts}; }

  /// The best value, the patience and the reductions, for a checkpoint.
  State save_state() const { return {.values = record_}; }
  /// Restores the state that `save_state` gave.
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
