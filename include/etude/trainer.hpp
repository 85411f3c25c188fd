// The trainer, and below it the algorithm that it runs.
#pragma once

#include <concepts>
#include <optional>
#include <stop_token>
#include <tuple>
#include <type_traits>
#include <utility>

#include "etude/core/data_sharding.hpp"
#include "etude/core/named_data.hpp"
#include "etude/core/random.hpp"
#include "etude/loop/bind/components.hpp"
#include "etude/loop/bind/data_source.hpp"
#include "etude/loop/bind/scheduler_reset.hpp"

namespace etude {

/// Trains a model with an optimizer and a scheduler. Policies, callbacks and reporters follow in any order.
template <class Model, class Optim, class Scheduler, class... Policies>
class Trainer {
  // A misuse gives one static_assert; the `if constexpr` below keeps further errors from burying it.
  static constexpr bool kUsable = detail::check_slots<Model, Optim, Scheduler, Policies...>();
  static_assert(kUsable || !kUsable);

 public:
  /// Keeps its arguments, and does nothing else. Pass a policy or a callback by `std::ref` to keep your own.
  Trainer(Model model, Optim optimizer, Scheduler scheduler, Policies... policies)
      : model_(std::move(model)),
        optimizer_(std::move(optimizer)),
        scheduler_(std::move(scheduler)),
        policies_(std::move(policies)...) {}

  /// Collective. Trains, and validates on `valid`: one data source, or several that are `named`. Unless it resumes a
  /// checkpoint, it starts from the model's present weights with a fresh optimizer state and schedule. Throws
  /// InputError if an option, the data or a checkpoint is to blame, and Error if the run cannot go on: another rank has
  /// failed, too many updates were skipped, or a save keeps failing. It also throws Error if the run ends with weights
  /// that have diverged, or whose values or validation loss are not finite. A request through `stop` on any rank
  /// ends the run within one batch, with the status `cancelled`; an unfinished update or validation counts for nothing.
  template <class Train, class Valid>
    requires(!std::same_as<std::remove_cvref_t<Valid>, FitOptions>)
  Summary fit(Train&& train, Valid&& valid, const FitOptions& options = {}, const std::stop_token& stop = {}) {
    if constexpr (kUsable && detail::check_training_source<Train>()) {
      scheduler_reset_.before_fit(scheduler_);
      detail::Components components = detail::components_of(model_, optimizer_, scheduler_, policies_);
      components.stop = stop;
      if constexpr (!std::same_as<Valid, detail::NoData>) {
        components.validate = detail::run_validation;
        components.validate_aside = detail::run_validation_aside;
      }
      Summary summary = detail::fit(components, detail::training_source(model_, train),
                                    detail::validation_sources(model_, valid), options);
      scheduler_reset_.after_fit(scheduler_);
      return summary;
    }
    return {};
  }

  /// Collective. Trains without validation.
  template <class Train>
  Summary fit(Train&& train, const FitOptions& options = {}, const std::stop_token& stop = {}) {
    return fit(train, detail::NoData{}, options, stop);
  }

  /// Collective. The weighted means of the loss and the stats over `valid`, in evaluation mode. It throws as `fit`
  /// does.
  template <class Valid>
  Report validate(Valid&& valid) {
    return validate(valid, {}).value();
  }

  /// Collective. The same, or nothing if a stop is requested through `stop` on any rank.
  template <class Valid>
  std::optional<Report> validate(Valid&& valid, const std::stop_token& stop) {
    detail::Components components = detail::components_of(model_, optimizer_, scheduler_, policies_);
    components.stop = stop;
    return detail::validate(std::move(components), detail::validation_sources(model_, valid));
  }

  /// The model that the trainer was built from.
  Model& model() { return model_; }
  /// The trainer's optimizer.
  Optim& optimizer() { return optimizer_; }
  /// The trainer's scheduler.
  Scheduler& scheduler() { return scheduler_; }
  /// The trainer's policy or callback of this type.
  template <class Policy>
  Policy& policy() {
    return std::get<Policy>(policies_);
  }

 private:
  Model model_;
  Optim optimizer_;
  Scheduler scheduler_;
  std::tuple<Policies...> policies_;
  detail::SchedulerReset scheduler_reset_;
};

}  // namespace etude

#if !defined(ETUDE_COMPILED) || defined(ETUDE_COMPILING_TRAINER)
#include "etude/loop/entry_points.hpp"

namespace etude::detail {

/// The epoch loop. With several ranks, all take the same steps.
ETUDE_INLINE Summary TrainingLoop::run() {
  begin_fit();  // resumes a checkpoint, if there is one; otherwise validates pretrained weights
  while (has_work_left()) {
    BatchPrefetcher batches = begin_epoch();
    after_update();  // if the run was cancelled just there
    while (may_update() && control_.epoch_goes_on()) {
      update(batches);
      control_.set_has_data(batches.more());
      sync_control();  // the ranks learn of each other's data, and of requests to stop or to save
      after_update();  // validates and saves, where those are due
    }
    if (interrupted() || control_.epoch_goes_on()) {
      break;
    }
    report_epoch(batches);
    if (!validate()) {
      break;
    }
    end_epoch();
    save_if_due(SavePoint::epoch);
  }
  if (needs_last_validation()) {
    validate(/*scheduled=*/false);
  }
  return end_fit();
}

/// One update. On a GPU all of it is only queued: the device decides whether to skip, and the host reads that later.
ETUDE_INLINE void TrainingLoop::update(BatchPrefetcher& batches) {
  guard_.begin_update(hooks_, /*again=*/std::exchange(state_.open.update, true));
  const FrozenStatistics::Scope frozen = frozen_statistics_.hold();  // BatchNorm in frozen parts

  // Gradient accumulation: forward and backward on each micro-batch, with the loss scaled under fp16. At an epoch's end
  // a rank may have fewer, or none. Running out of memory (OOM) cancels the window on all ranks.
  accumulator_.begin_window();
  if (data_.train().has_loss_terms) {
    accumulator_.all_reduce_term_weights(batches.look_ahead(options_.accum_grad));
  }
  while (accumulator_.micro_batches() < options_.accum_grad && takes_another(batches)) {
    accumulator_.accumulate(batches.take(), metrics_.next_update());
  }

  // The learning rate depends on whether the previous update was applied.
  read_previous_step();
  Schedule schedule = schedules_.next(state_.base_rates, state_.progress, state_.idle_updates);

  // The all-reduce: the strategy sums the gradients, and the weights of their batches, over the ranks. etude's own
  // strategies began the sum during backward, and finish it here.
  std::optional<ReducedWindow> whole =
      accumulator_.all_reduce(metrics_.next_update(), components_.stop.stop_requested());
  if (!whole) {
    frozen_statistics_.restore();
    return;  // the run has been cancelled within the window, which a resumed run takes again
  }
  ReducedWindow& window = *whole;

  PendingStep step = stepper_.begin_step(window);
  if (window.has_gradients()) {
    ScaledGradients gradients = stepper_.gradients(window);
    before_optimizer_step(gradients, window);  // calls on_before_optimizer_step
    stepper_.add_noise(gradients, metrics_.next_update());
    // Gradient clipping only finds a divisor, and any overflow. The step applies the divisor, and then moves the loss
    // scale.
    const StepDecision decision = stepper_.clip(gradients, window, step);
    stepper_.step(gradients, decision, schedule, accumulator_.closure(window));
  } else {
    stepper_.skip(window, step);
  }
  stepper_.end_step(step);
  frozen_statistics_.restore();

  // The metrics take the step, the callbacks run, and WeightEma takes the weights into the EMA.
  end_update(window.sums, std::move(step), std::move(schedule.rates));
}

}  // namespace etude::detail
#endif
