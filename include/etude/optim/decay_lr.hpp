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
  explicit LambdaLr(std::function<double(std::int64_t)> factor, Cadence cadence = Cadence::epoch);

  Cadence cadence() const { return cadence_; }
  double rate(double base, std::int64_t step) const { return base * factor_(step - 1); }

 private:
  std::function<double(std::int64_t)> factor_;
  Cadence cadence_;
};

/// The options of StepLr.
struct StepLrOptions {
  std::int64_t step_size = 1;
  double gamma = 0.1;
  Cadence cadence = Cadence::epoch;
};

/// Multiplies the rate by `gamma` after every `step_size` epochs.
class StepLr : public LambdaLr {
 public:
  explicit StepLr(const StepLrOptions& o);
};

/// The options of MultiStepLr.
struct MultiStepLrOptions {
  std::vector<std::int64_t> milestones{};
  double gamma = 0.1;
  Cadence cadence = Cadence::epoch;
};

/// Multiplies the rate by `gamma` after each of the epochs in `milestones`.
class MultiStepLr : public LambdaLr {
 public:
  explicit MultiStepLr(const MultiStepLrOptions& o);
};

/// The options of ExponentialLr.
struct ExponentialLrOptions {
  double gamma = 1;
  Cadence cadence = Cadence::epoch;
};

/// Multiplies the rate by `gamma` after each epoch.
class ExponentialLr : public StepLr {
 public:
  explicit ExponentialLr(const ExponentialLrOptions& o) : StepLr({1, o.gamma, o.cadence}) {}
};

/// The options of CosineLr.
struct CosineLrOptions {
  std::int64_t t_max = 0;
  double eta_min = 0;
  Cadence cadence = Cadence::epoch;
};

/// Falls along a cosine to `eta_min` in `t_max` epochs, and then rises along it again, as CosineAnnealingLR does.
class CosineLr {
 public:
  explicit CosineLr(const CosineLrOptions& options);

  Cadence cadence() const { return options_.cadence; }

  double rate(double base, std::int64_t step) const;
  std::optional<std::int64_t> last_step(detail::Internal /*key*/) const { return options_.t_max; }

 private:
  CosineLrOptions options_;
};

/// The options of PlateauLr, with the defaults of ReduceLROnPlateau.
struct PlateauLrOptions {
  /// A validation metric: "loss", or the name of a stat.
  std::string metric = "loss";
  Better better = Better::lower;
  double factor = 0.1;
  std::int64_t patience = 10;
  /// What an improvement has to exceed: a share of the best value, or else an amount.
  double threshold = 1e-4;
  bool relative = true;
  std::int64_t cooldown = 0;
  double min_lr = 0;
  /// A smaller cut is not made.
  double eps = 1e-8;
};

/// Multiplies the rate by `factor` after more than `patience` epochs without improvement.
class PlateauLr {
 public:
  explicit PlateauLr(const PlateauLrOptions& options = {});

  static Cadence cadence() { return Cadence::metric; }
  std::string metric() const { return options_.metric; }

  double rate(double base, std::int64_t /*step*/) const;
  void observe(double value);

  void restart(detail::Internal /*key*/) { record_ = {}; }
  bool forget_scores(detail::Internal /*key*/) {
    record_ = {.cuts = record_.cuts};
    return true;
  }

  State save_state() const { return {.values = record_}; }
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
#include "etude/detail/optim/decay_lr_impl.hpp"
#endif
