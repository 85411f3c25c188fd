// The driver of one call to `fit`. It builds the parts that the algorithm in trainer.hpp and its steps use.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "etude/core/detail/check_fit_options.hpp"
#include "etude/loop/guard/frozen_statistics.hpp"
#include "etude/loop/kernel_agreement.hpp"
#include "etude/loop/resume/checkpoint_connector.hpp"
#include "etude/loop/seed_watch.hpp"
#include "etude/loop/start.hpp"
#include "etude/loop/update/gradient_accumulator.hpp"
#include "etude/loop/update/optimizer_stepper.hpp"
#include "etude/loop/validator.hpp"

namespace etude::detail {

class TrainingLoop {
 public:
  /// Collective.
  TrainingLoop(Components& components, CollectiveCall& call, const DataSource& train,
               const std::vector<DataSource>& valid, const FitOptions& options)
      : components_(components),
        hooks_(components.hooks),
        world_(components.world),
        call_(call),
        logger_(call.logger()),
        communicator_(world_),
        options_(check(options)),
        data_(train, valid, options_.accum_grad, world_),
        schedules_(components.optimizer, components.scheduler),
        fingerprint_(checked_fingerprint(components, data_, schedules_, options_)),
        strategy_(start_training(components, schedules_, call)),
        traits_(strategy_.traits()),
        state_{.base_rates = components.optimizer.base_rates()},
        call_state_{.validates = !valid.empty(), .saves = components.make_checkpointer != nullptr},
        torch_(world_.device(), options_.deterministic),
        mode_(components.module, /*training=*/true),
        clock_(world_.device()),
        unreadable_(options_.max_unreadable, state_.unreadable, logger_),
        metrics_(state_, options_, world_, logger_, unreadable_, clock_, schedules_.size(),
                 components.precision.min_loss_scale),
        control_(logger_, traits_.stop_with_shortest),
        kernels_(logger_),
        run_(options_, world_, components.module, state_, call_state_, metrics_, control_, logger_),
        ema_(options_.running_average, strategy_.parameters(), state_.progress.updates),
        guard_(components.module, components.set_num_updates, strategy_, ema_, run_, logger_),
        frozen_statistics_(components.module, components.exported_parts, options_.freeze_batch_norm, logger_),
        accumulator_(strategy_, components.precision, world_, guard_, unreadable_, clock_, state_.reference_weight,
                     {.accum_grad = options_.accum_grad,
                      .optimizers = schedules_.size(),
                      .needs_closure = components.optimizer.needs_closure(),
                      .graphs = options_.graphs,
                      .seed = [this](std::int64_t index) { seed(Draw::training, index); },
                      .tell = [this](const Notice& notice) { logger_.notify_from_rank(notice); }}),
        stepper_(strategy_, components.optimizer, components.precision, guard_.buffers(), clock_, options_, world_),
        soundness_(options_, state_, strategy_, components.module, world_),
        best_(options_.restore_best_weights, strategy_, components.module, state_.kept),
        selector_(options_, state_, best_, soundness_, logger_),
        validator_(components, data_, unreadable_, run_, state_, guard_, ema_, metrics_, logger_, strategy_, selector_),
        connector_{fingerprint_,
                   {components, strategy_, ema_, best_},
                   state_,
                   call_state_,
                   run_,
                   data_,
                   guard_,
                   schedules_,
                   metrics_,
                   logger_,
                   soundness_,
                   [this](const WeightReader& read, WeightsSource source) {
                     return validate_aside(read, source).value_or(Metrics{});
                   }} {
    if (world_.device().is_cpu()) {  // where a resumed run has to be exact
      exact_script_.emplace(components);
    }
  }

  /// These two are defined in trainer.hpp.
  Summary run();
  void update(BatchPrefetcher& batches);

  /// The strategy's `finish` comes next, which makes the weights whole.
  void restore_best_after_failure() noexcept {
    try {
      if (!call_state_.restored_best) {
        best_.restore();
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to report
    }
  }

 private:
  /// Whether a stop was asked for, as opposed to a limit being reached.
  bool interrupted() const { return call_state_.status != Status::finished; }
  bool cancelled() const { return call_state_.status == Status::cancelled; }
  /// Whether the run is left where it is, to be resumed or dropped, and so gets no verdict.
  bool suspended() const { return cancelled() || call_state_.status == Status::preempted; }
  /// The metrics have read any step that could reach `max_update`.
  bool may_update() const {
    return !interrupted() && (options_.max_update == 0 || state_.progress.updates < options_.max_update);
  }
  bool has_epochs_left() const { return may_update() && state_.progress.epochs < options_.max_epoch; }
  /// Whether a cancelled run has yet to do what follows its last update, which may have reached `max_update`.
  bool has_work_left() const {
    return has_epochs_left() ||
           (state_.open.after_update && !interrupted() && state_.progress.epochs < options_.max_epoch);
  }
  bool joins_batches() const { return options_.accum_grad > 1 || world_.size() > 1; }
  bool validation_due() { return run_.validates() && metrics_.every(options_.validate_interval); }

  /// Whether `max_update` has left weights that no validation has seen.
  bool needs_last_validation() const {
    return run_.validates() && !interrupted() && (!state_.valid || state_.valid->updates != state_.progress.updates);
  }

  void seed(Draw draw, std::int64_t index) {
    torch_.seed(derive_seed(options_.seed, draw, state_.progress.epochs, index));
  }

  // The steps of the algorithm, which steps/ defines. All ranks take each step.

  // steps/fit.hpp
  void begin_fit();
  void validate_pretrained();
  void describe_run();
  /// The run has been saved by now, so that starting it again gives the same verdict.
  void require_sound_ending();
  Summary end_fit();

  // steps/epoch.hpp
  BatchPrefetcher begin_epoch();
  /// Reports the epoch's training, once its data has run out.
  void report_epoch(BatchPrefetcher& batches);
  void end_epoch();

  // steps/update.hpp
  /// Whether this rank takes another batch into the window.
  bool takes_another(BatchPrefetcher& batches) const;
  void read_previous_step();
  void before_optimizer_step(ScaledGradients& gradients, const ReducedWindow& window);
  void end_update(const AccumulationWindow& sums, PendingStep step, std::vector<double> rates);

  // steps/control.hpp
  /// The ranks learn of each other's data and metrics, and of requests to stop or to save.
  void sync_control();
  /// Validates and saves, where those are due.
  void after_update();
  /// A validation that only `max_update` called for is not `scheduled`: a longer run would not have validated there.
  /// Gives false if the validation has been cancelled.
  bool validate(bool scheduled = true);
  std::optional<Metrics> validate_aside(const WeightReader& read, WeightsSource source);
  void save_if_due(SavePoint point);

  Components& components_;
  const Hooks& hooks_;
  const World& world_;
  CollectiveCall& call_;
  RankZeroLogger& logger_;
  Communicator communicator_;
  FitOptions options_;
  bool unstarted_ = false;  // cancelled before the starting weights had a score, so that there is nothing to save
  bool told_of_plan_ = false;
  bool told_of_inexact_terms_ = false;
  SeedWatch seed_watch_;

  // The parts, in the order in which they are built.
  Datasets data_;
  OptimizerSchedules schedules_;
  RunFingerprint fingerprint_;  // taken before the strategy shards the module
  Strategy& strategy_;
  StrategyTraits traits_;
  TrainerState state_;
  CallState call_state_;
  std::optional<ScriptSettings<NoScriptOptimization>> exact_script_;
  TorchState torch_;
  ModeScope mode_;
  PhaseClock clock_;
  UnreadableUtterances unreadable_;
  MetricsAggregator metrics_;
  ControlSync control_;
  KernelAgreement kernels_;
  RunView run_;
  WeightEma ema_;
  ModuleGuard guard_;
  FrozenStatistics frozen_statistics_;
  GradientAccumulator accumulator_;
  OptimizerStepper stepper_;
  Soundness soundness_;
  BestWeights best_;
  WeightSelector selector_;
  Validator validator_;
  CheckpointConnector connector_;
  std::unique_ptr<Checkpointer> checkpointer_;
};

}  // namespace etude::detail
