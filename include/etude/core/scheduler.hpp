// The Scheduler slot.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/core/state.hpp"

namespace etude {

/// When a schedule moves on.
enum class Cadence : std::uint8_t {
  update,  ///< with each update that is applied
  epoch,   ///< with each epoch
  metric,  ///< with each epoch, after `observe` has been given the validation metric that `metric()` names
};

/// What the Scheduler slot takes. `rate(base, step)` is a group's learning rate for update or epoch number `step`,
/// from 1. The trainer does the counting, so a skipped update cannot move a schedule. Each further member of
/// AnyScheduler is an optional member of any scheduler, where `forget_scores` may also return `void`.
template <class T>
concept Scheduler = requires(const T& scheduler, double base, std::int64_t step) {
  { scheduler.cadence() } -> std::same_as<Cadence>;
  { scheduler.rate(base, step) } -> std::convertible_to<double>;
};

/// What a scheduler adds for `Cadence::metric`.
template <class T>
concept MetricScheduler = Scheduler<T> && requires(T& scheduler, double value) {
  { scheduler.metric() } -> std::convertible_to<std::string>;
  scheduler.observe(value);
};

/// A scheduler chosen at run time.
class AnyScheduler {
 public:
  /// Owns the scheduler, or refers to one that is given by `std::ref`.
  template <class T>
    requires(!std::same_as<T, AnyScheduler> && Scheduler<std::remove_reference_t<std::unwrap_reference_t<T>>>)
  AnyScheduler(T scheduler) : held_(std::make_unique<Holder<std::unwrap_reference_t<T>>>(std::move(scheduler))) {}

  /// Whether the schedule moves on with each update, with each epoch, or on a metric.
  Cadence cadence() const { return held_->cadence(); }
  /// The rate for step number `step`, from 1, of a group whose own rate is `base`.
  double rate(double base, std::int64_t step) const { return held_->rate(base, step); }
  /// The optimizer's momentum, or Adam's first beta, for a step; nothing if the schedule leaves the momentum alone.
  std::optional<double> momentum(std::int64_t step) const { return held_->momentum(step); }
  /// The step at which the warm-up ends, if there is one. A run that ends well before that step warns.
  std::optional<std::int64_t> peak_step() const { return held_->peak_step(); }
  /// The step at which the rate stops falling, if there is one. A run that goes on well beyond that step warns.
  std::optional<std::int64_t> last_step() const { return held_->last_step(); }
  /// Called at the start of each `fit`, before a checkpoint's state is loaded.
  void restart() { held_->restart(); }
  /// Called before a run's first update with the number of updates that are planned, if that number is known.
  void fit_to_run(std::int64_t updates) { held_->fit_to_run(updates); }
  /// For `Cadence::metric`: the validation metric that the scheduler watches.
  std::string metric() const { return held_->metric(); }
  /// For `Cadence::metric`: takes the metric's value, at an epoch's end.
  void observe(double value) { held_->observe(value); }
  /// For `Cadence::metric`: called when a run resumes with other validation data, whose scores cannot be compared with
  /// the earlier scores. Gives false if the scheduler keeps the earlier scores, and the run then warns.
  bool forget_scores() { return held_->forget_scores(); }
  /// One scheduler for each optimizer, as `Schedulers` has; by default this scheduler alone, which serves them all.
  std::vector<AnyScheduler*> members() { return held_->members(*this); }
  /// The scheduler's state, for a checkpoint; empty if there is none.
  State save_state() const { return held_->save_state(); }
  /// Restores the state that `save_state` gave.
  void load_state(const State& state) { held_->load_state(state); }

 private:
  struct Interface {
    virtual ~Interface() = default;
    virtual Cadence cadence() const = 0;
    virtual double rate(double base, std::int64_t step) const = 0;
    virtual std::optional<double> momentum(std::int64_t step) const = 0;
    virtual std::vector<AnyScheduler*> members(AnyScheduler& self) = 0;
    virtual std::string metric() = 0;
    virtual void observe(double value) = 0;
    virtual std::optional<std::int64_t> peak_step() const = 0;
    virtual std::optional<std::int64_t> last_step() const = 0;
    virtual void restart() = 0;
    virtual void fit_to_run(std::int64_t updates) = 0;
    virtual bool forget_scores() = 0;
    virtual State save_state() const = 0;
    virtual void load_state(const State& state) = 0;
  };

  template <class T>
  struct Holder final : Interface {
    static constexpr bool watches = MetricScheduler<std::remove_reference_t<T>>;

    explicit Holder(T given) : scheduler(std::forward<T>(given)) {}
    Cadence cadence() const override { return scheduler.cadence(); }
    double rate(double base, std::int64_t step) const override { return scheduler.rate(base, step); }
    std::optional<double> momentum([[maybe_unused]] std::int64_t step) const override {
      if constexpr (requires { scheduler.momentum(step); }) {
        return scheduler.momentum(step);
      }
      return std::nullopt;
    }
    std::vector<AnyScheduler*> members(AnyScheduler& self) override {
      if constexpr (requires { requires std::same_as<decltype(scheduler.members()), std::vector<AnyScheduler*>>; }) {
        return scheduler.members();
      }
      return {&self};
    }
    std::string metric() override {
      if constexpr (watches) {
        return scheduler.metric();
      } else {
        throw Error("a scheduler with Cadence::metric needs `std::string metric() const` and `void observe(double)`");
      }
    }
    void observe([[maybe_unused]] double value) override {
      if constexpr (watches) {
        scheduler.observe(value);
      }
    }
    std::optional<std::int64_t> peak_step() const override {
      if constexpr (requires { scheduler.peak_step(); }) {
        return scheduler.peak_step();
      }
      return std::nullopt;
    }
    std::optional<std::int64_t> last_step() const override {
      if constexpr (requires { scheduler.last_step(); }) {
        return scheduler.last_step();
      }
      return std::nullopt;
    }
    void restart() override {
      if constexpr (requires { scheduler.restart(); }) {
        scheduler.restart();
      }
    }
    void fit_to_run([[maybe_unused]] std::int64_t updates) override {
      if constexpr (requires { scheduler.fit_to_run(updates); }) {
        scheduler.fit_to_run(updates);
      }
    }
    bool forget_scores() override {
      if constexpr (requires { bool(scheduler.forget_scores()); }) {
        return scheduler.forget_scores();
      } else if constexpr (requires { scheduler.forget_scores(); }) {
        scheduler.forget_scores();
        return true;
      }
      return false;
    }
    State save_state() const override { return detail::state_of(scheduler); }
    void load_state(const State& state) override { detail::restore(scheduler, state); }
    T scheduler;
  };

  std::unique_ptr<Interface> held_;
};

}  // namespace etude
