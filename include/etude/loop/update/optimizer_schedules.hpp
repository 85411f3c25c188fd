// Pairs each optimizer with its scheduler, and works out what they set for an update.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/optimizer.hpp"
#include "etude/core/run.hpp"
#include "etude/core/scheduler.hpp"

namespace etude::detail {

/// An `optim_idx` that names no one optimizer.
inline constexpr std::int64_t kAllOptimizers = -1;

/// For each group of each optimizer.
struct Schedule {
  std::vector<double> rates{};
  std::vector<std::optional<double>> momenta{};
};

/// Most runs have one pair. A lone scheduler serves all the optimizers.
class OptimizerSchedules {
 public:
  OptimizerSchedules(AnyOptimizer& optimizer, AnyScheduler& scheduler)
      : optimizers_(optimizer.members({})), schedulers_(scheduler.members()) {}

  std::int64_t size() const { return std::ssize(optimizers_); }

  /// Binds `optimizer`, which must be the optimizer that the constructor was given.
  void start(AnyOptimizer& optimizer, const NamedTensors& parameters, const TiedNames& tied) {
    if (schedulers_.size() > 1 && schedulers_.size() != optimizers_.size()) {
      throw InputError(
          concat("there are ", schedulers_.size(), " schedulers for ", size(), " optimizers: give each one"));
    }
    for (std::size_t i = 0; i < optimizers_.size(); ++i) {
      if (scheduler_of(i).momentum(1) && !optimizers_[i]->accept_momentum()) {
        throw InputError("the scheduler sets a momentum, which this optimizer does not take: turn cycle_momentum off");
      }
    }
    for (AnyScheduler* scheduler : schedulers_) {
      scheduler->restart();
    }
    optimizer.bind(parameters, tied);
    for (std::size_t i = 0; i < optimizers_.size(); ++i) {
      owners_.insert(owners_.end(), optimizers_[i]->base_rates().size(), i);
    }
  }

  /// `idle_updates` counts, for each optimizer, the updates that stepped another optimizer.
  Schedule next(const std::vector<double>& base_rates, const Progress& progress,
                const std::vector<std::int64_t>& idle_updates) const {
    Schedule schedule;
    for (std::size_t group = 0; group < base_rates.size(); ++group) {
      const std::size_t owner = owners_[group];
      const AnyScheduler& scheduler = scheduler_of(owner);
      const std::int64_t updates = progress.updates - (idle_updates.empty() ? 0 : idle_updates[owner]);
      const std::int64_t step = 1 + (scheduler.cadence() == Cadence::update ? updates : progress.epochs);
      const double rate = schedule.rates.emplace_back(scheduler.rate(base_rates[group], step));
      require_option(std::isfinite(rate) && rate >= 0, "the scheduler's rate", rate, "finite, and 0 or more");
      const double momentum = schedule.momenta.emplace_back(scheduler.momentum(step)).value_or(0);
      require_option(momentum >= 0 && momentum < 1, "the scheduler's momentum", momentum, "at least 0 and below 1");
    }
    return schedule;
  }

  /// Takes each update's rates, and warns once when they have all been 0 for longer than a warm-up's first steps.
  std::optional<Notice> review(const std::vector<double>& rates, std::int64_t update) {
    constexpr std::int64_t patience = 3;
    const bool idle = std::ranges::all_of(rates, [](double rate) { return rate == 0; });
    idle_since_ = idle ? idle_since_.value_or(update) : std::optional<std::int64_t>();
    if (!idle || update + 1 - *idle_since_ < patience || std::exchange(told_of_idling_, true)) {
      return std::nullopt;
    }
    return Notice{.kind = NoticeKind::warning,
                  .message = concat("the learning rate has been 0 since update ", *idle_since_,
                                    ", so the updates change nothing: lengthen the schedule, or shorten the run")};
  }

  /// Each group's members, where its optimizer tells them.
  std::vector<std::optional<GroupInfo>> groups() const {
    std::vector<std::optional<GroupInfo>> all;
    for (const AnyOptimizer* optimizer : optimizers_) {
      const std::vector<GroupInfo> own = optimizer->groups({});
      for (std::size_t group = 0; group < optimizer->base_rates().size(); ++group) {
        all.push_back(group < own.size() ? std::optional(own[group]) : std::nullopt);
      }
    }
    return all;
  }

  const std::vector<AnyScheduler*>& schedulers() const { return schedulers_; }

  /// Call when the validation data has changed, so that no later score is compared with an earlier score.
  void forget_scores(std::vector<std::string>& warnings) const {
    for (AnyScheduler* scheduler : watchers()) {
      if (!scheduler->forget_scores()) {
        warnings.push_back("the scheduler has watched '" + scheduler->metric() + "' on the earlier validation data");
      }
    }
  }

  /// The schedulers that watch a validation metric.
  std::vector<AnyScheduler*> watchers() const {
    std::vector<AnyScheduler*> found = schedulers_;
    std::erase_if(found, [](const AnyScheduler* scheduler) { return scheduler->cadence() != Cadence::metric; });
    return found;
  }

 private:
  const AnyScheduler& scheduler_of(std::size_t optimizer) const { return *schedulers_[optimizer % schedulers_.size()]; }

  std::vector<AnyOptimizer*> optimizers_;
  std::vector<AnyScheduler*> schedulers_;
  std::vector<std::size_t> owners_;  // of each group
  std::optional<std::int64_t> idle_since_;
  bool told_of_idling_ = false;
};

}  // namespace etude::detail
