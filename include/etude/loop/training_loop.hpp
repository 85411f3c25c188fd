// The driver of one call to `fit`. It builds the parts, and has the steps of the algorithm in trainer.hpp.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "etude/core/detail/check_fit_options.hpp"
#include "etude/loop/guard/frozen_statistics.hpp"
#include "etude/loop/kernel_agreement.hpp"
#include "etude/loop/resume/checkpoint_connector.hpp"
#include "etude/loop/run_plan.hpp"
#include "etude/loop/start.hpp"
#include "etude/loop/update/gradient_accumulator.hpp"
#include "etude/loop/update/gradient_hook.hpp"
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
        stepper_(strategy_, components.optimizer, components.precision, guard_.buffers(), clock_, options_,
                 world_.device()),
        soundness_(options_, state_, strategy_, components.module, world_),
        validator_(components, data_, unreadable_, run_, state_, guard_, ema_, metrics_, logger_, strategy_,
                   soundness_),
        connector_{fingerprint_,
                   {components, strategy_, ema_},
                   state_,
                   call_state_,
                   run_,
                   data_,
                   guard_,
                   schedules_,
                   metrics_,
                   logger_,
                   soundness_,
                   [this](const WeightReader& read) {
                     return components_.validate_aside(validator_, read, WeightsSource::average);
                   }} {
    if (world_.device().is_cpu()) {  // where a resumed run has to be exact
      exact_script_.emplace(components, kScriptOptimization);
    }
  }

  /// These two are defined in trainer.hpp.
  Summary run();
  void update(BatchPrefetcher& batches);

 private:
  /// Whether a stop was asked for, as opposed to a limit being reached.
  bool interrupted() const { return call_state_.status != Status::finished; }
  /// The metrics have read any step that could reach `max_update`.
  bool may_update() const {
    return !interrupted() && (options_.max_update == 0 || state_.progress.updates < options_.max_update);
  }
  bool has_epochs_left() const { return may_update() && state_.progress.epochs < options_.max_epoch; }
  bool joins_batches() const { return options_.accum_grad > 1 || world_.size() > 1; }
  bool validation_due() { return run_.validates() && metrics_.every(options_.validate_interval); }

  /// Whether `max_update` has left weights that no validation has seen.
  bool needs_last_validation() const {
    return run_.validates() && !interrupted() && (!state_.valid || state_.valid->updates != state_.progress.updates);
  }

  void seed(Draw draw, std::int64_t index) {
    torch_.seed(derive_seed(options_.seed, draw, state_.progress.epochs, index));
  }

  // The steps, in the order in which the algorithm takes them. All ranks take each step.

  void begin_fit() {
    logger_.hold();
    soundness_.note_constants();
    if (call_state_.saves) {
      checkpointer_ = components_.make_checkpointer(run_, connector_);
    }
    validator_.begin_fit(checkpointer_.get(), may_update());
    for (const DatasetInfo& info : data_.infos()) {
      call_state_.rejected_utterances += count_of(info.rejects);
      unreadable_.add_known(info.unreadable);
    }
    guard_.begin_fit(hooks_.on_fit_begin);
    logger_.release();
    guard_.restore_freezing_and_modes();
    describe_run();
    if (!run_.resumed()) {
      warn_of_unloaded(components_, logger_);
      validate_pretrained();
    }
    sync_control();
    metrics_.skip_time();
  }

  void validate_pretrained() {
    const bool pretrained = is_pretrained(components_, options_);
    state_.pretrained = pretrained && !has_random_parts(components_);
    if (pretrained && run_.validates()) {
      const Metrics scores = components_.validate_aside(validator_, {}, WeightsSource::initial);
      validator_.set_initial_scores(scores);
      metrics_.skip_time();
      state_.initial_weights_kept = checkpointer_ && checkpointer_->save_initial_weights(scores);
    }
  }

  void describe_run() {
    if (!traits_.description.empty()) {
      logger_.notify({.message = traits_.description});
    }
    if (const std::string& warning = WorldAccess::warning(world_); !warning.empty()) {
      logger_.warn(warning);
    }
    logger_.notify_all(describe_parameters(components_.module, schedules_, state_.base_rates));
    if (components_.optimizer.needs_closure() && (options_.grad_clip > 0 || options_.grad_noise.scale > 0)) {
      logger_.notify({.message = "L-BFGS needs the loss's true gradient, so grad_clip and grad_noise have no effect"});
    }
    if (run_.resumed() && !interrupted() && !has_epochs_left()) {
      logger_.notify({.message = "this run has reached its end already: to go on, raise max_epoch or max_update"});
    }
    if (!run_.resumed() || call_state_.data_changed) {
      for (const DatasetInfo& info : data_.infos()) {
        logger_.notify_all(notices_of(info));
      }
    }
  }

  BatchPrefetcher begin_epoch() {
    set_activity(world_, "the start of epoch ", run_.epoch());
    Progress& progress = state_.progress;
    if (progress.batches == 0) {
      state_.max_local_batches = 0;
      state_.epoch = {};
      guard_.begin_epoch(hooks_.on_epoch_begin);
    } else {
      guard_.repeat(hooks_.on_epoch_resume);
    }
    const Stopwatch watch;
    const DataSource& train = data_.train();
    train.inexact_terms->refused = joins_batches() && !run_.resumed();
    const DataSource::BeforeDraw seed_source = [this](std::int64_t index) { seed(Draw::source, index); };
    train.set_epoch(options_.seed, progress.epochs, seed_source);
    const std::optional<std::int64_t> size = train.size();
    clock_.add_data_wait(watch.seconds());
    const int sources = data_.train_sharding() == DataSharding::per_rank ? world_.size() : 1;
    progress.batches_in_epoch = size ? std::optional(*size * sources) : std::nullopt;
    if (progress.epochs == 0 && progress.batches == 0) {
      fit_schedules(schedules_, progress, options_, communicator_, data_.train_sharding());
    }
    if (!std::exchange(told_of_plan_, true)) {
      if (world_.rank() == 0 && !hooks_.on_plan.empty()) {
        hooks_.on_plan(plan_of(components_, data_, progress, options_, call_state_.resumed));
      }
      logger_.notify_all(describe_schedules(schedules_, progress, options_, world_.size()));
    }

    const bool keeps_batches =
        (train.has_loss_terms || components_.optimizer.needs_closure()) && options_.accum_grad > 1;
    BatchPrefetcher batches(
        train, world_, {data_.train_sharding(), progress.batches, state_.max_local_batches, keeps_batches, seed_source},
        clock_);
    control_.set_has_data(batches.more());
    sync_control();
    if (progress.batches == 0) {
      state_.lead_rank = control_.first_rank_with_data();
    }
    return batches;
  }

  /// Whether this rank takes another batch into the window.
  bool takes_another(BatchPrefetcher& batches) const {
    if (traits_.stop_with_shortest && accumulator_.micro_batches() > 0) {
      return communicator_.all_reduce_and(batches.more(), Topic::batch);
    }
    return batches.more();
  }

  void read_previous_step() {
    try {
      metrics_.read_pending_step();
    } catch (const Error&) {
      guard_.buffers().restore();  // the previous update has ended the run, so the present update must leave no trace
      throw;
    }
  }

  void before_optimizer_step(ScaledGradients& gradients) {
    guard_.observe_gradients(metrics_.next_update());
    ema_.before_step();
    if (!hooks_.on_before_optimizer_step.empty()) {
      call_on_whole_gradients(gradients, strategy_, communicator_, components_.precision.loss_scale().defined(),
                              [this](const Gradients& whole) {
                                hooks_.on_before_optimizer_step(run_, whole);
                                guard_.check(ModuleGuard::Editor::callback);
                              });
    }
  }

  void end_update(const AccumulationWindow& sums, PendingStep step, std::vector<double> rates) {
    state_.progress.batches += sums.batches;
    state_.max_local_batches += sums.max_local_batches;
    if (traits_.synchronize_each_update) {
      strategy_.synchronize(state_.lead_rank);
    } else {
      guard_.share_buffers(state_.lead_rank);
    }
    guard_.accept();
    if (const std::optional<Notice> warning = schedules_.review(rates, metrics_.next_update())) {
      logger_.notify(*warning);
    }
    if (*data_.train().inexact_terms && joins_batches() && !std::exchange(told_of_inexact_terms_, true)) {
      logger_.warn(describe_terms_fault(data_.train().inexact_terms->fault));
    }
    const at::Tensor skip = step.skip;
    set_activity(world_, "the callbacks or the loading after update ", metrics_.next_update());
    metrics_.add(std::move(step), std::move(rates));
    if (metrics_.every(options_.log_interval)) {
      metrics_.report_interval();
    }
    guard_.call(hooks_.on_update_end);
    if (skip.defined()) {
      ema_.observe(skip);
    }
  }

  /// The ranks learn of each other's data and metrics, and of requests to stop or to save.
  void sync_control() {
    const TraceSpan span("etude::agreement");
    if (checkpointer_) {
      checkpointer_->poll();
    }
    if (guard_.replicas().has_edits()) {
      control_.request(ControlSync::kCompareWeights);
    }
    if (kernels_.has_news()) {
      control_.request(ControlSync::kAgreeOnKernels);
    }
    metrics_.merge(control_.all_gather(metrics_.take_unmerged()));
    if (control_.take(ControlSync::kCompareWeights)) {
      guard_.replicas().all_gather_edits();
    }
    if (control_.take(ControlSync::kAgreeOnKernels)) {
      kernels_.all_gather();
    }
    if (control_.take(ControlSync::kStop) && !interrupted()) {
      call_state_.status = Status::early_stopped;
    }
  }

  /// A validation that only `max_update` called for is not `scheduled`: a longer run would not have validated there.
  void validate(bool scheduled = true) {
    if (!run_.validates()) {
      return;
    }
    set_activity(world_, "validation");
    metrics_.all_reduce();
    metrics_.count_time();
    components_.validate(validator_, scheduled, may_update());
    sync_control();
    metrics_.skip_time();
  }

  void save_if_due(SavePoint point) {
    if (control_.take(ControlSync::kPreempt) && has_epochs_left()) {
      call_state_.status = Status::preempted;
    }
    if (checkpointer_) {
      const TraceSpan span("etude::checkpoint");
      checkpointer_->save_if_due(point, control_.take(ControlSync::kSave));
    }
  }

  /// Reports the epoch's training, once its data has run out.
  void report_epoch(BatchPrefetcher& batches) {
    const std::vector<BatchInfo> left = batches.drain();
    if (state_.progress.batches == 0) {
      throw InputError(concat("the training data has no batches in epoch ", run_.epoch(),
                              traits_.stop_with_shortest ? " on some rank" : "",
                              ": check its filters, and that begin() starts a new pass each time"));
    }
    metrics_.all_reduce();
    if (traits_.stop_with_shortest) {
      state_.dropped_utterances += report_dropped(logger_, left, run_.epoch());
    }
    guard_.warn_of_unused();
    state_.train = metrics_.epoch_report();
    logger_.report(*state_.train);
  }

  void end_epoch() {
    for (AnyScheduler* scheduler : schedules_.watchers()) {
      scheduler->observe(metric_for("the scheduler", state_.valid.value().metrics, scheduler->metric()));
    }
    const std::string edited = guard_.call(hooks_.on_epoch_end);
    if (run_.validates() && !ema_.enabled()) {
      validator_.warn_of_late_edit(edited);
    }
    metrics_.report_logged(Span::epoch);
    ++state_.progress.epochs;
    state_.progress.batches = 0;
    sync_control();
  }

  /// The run has been saved by now, so that starting it again gives the same verdict.
  void require_sound_ending() {
    if (const std::string fault = soundness_.fault(); !fault.empty()) {
      std::filesystem::path sound;
      if (checkpointer_) {
        checkpointer_->close();
        sound = checkpointer_->weights_file();
      }
      throw Error(concat("the run has failed: ", fault, ". ",
                         sound.empty() ? "It leaves no weights to use"
                                       : "The best weights from before the failure are in " + sound.string()));
    }
    if (state_.progress.updates == 0 && state_.progress.skipped_updates > 0) {
      logger_.warn("the run has skipped each of its updates, so the model has not been trained at all");
    }
    validator_.warn_unless_improved();
  }

  Summary end_fit() {
    set_activity(world_, "the end of the run");
    metrics_.all_reduce();
    // Otherwise an epoch's report has covered the last updates, or a resumed run's next report will.
    if (state_.progress.batches > 0 && call_state_.status != Status::preempted) {
      if (options_.log_interval > 0) {
        metrics_.report_interval();
      }
      metrics_.report_leftover_logged();
      guard_.warn_of_unused();
    }
    save_if_due(SavePoint::end);
    if (call_state_.status != Status::preempted) {
      require_sound_ending();
    }
    guard_.synchronize(state_.lead_rank);
    if (ema_.apply()) {
      guard_.all_gather_weights();
    }
    call_.finish_strategy();
    hooks_.on_fit_end(run_);
    metrics_.report_logged(Span::epoch);
    if (checkpointer_) {
      checkpointer_->close();
    }
    Summary summary = run_.summary();
    summary.weights = checkpointer_ ? checkpointer_->weights_file() : "";
    if (world_.rank() == 0) {
      hooks_.on_summary(summary);
    }
    return summary;
  }

  Components& components_;
  const Hooks& hooks_;
  const World& world_;
  CollectiveCall& call_;
  RankZeroLogger& logger_;
  Communicator communicator_;
  FitOptions options_;
  bool told_of_plan_ = false;
  bool told_of_inexact_terms_ = false;

  // The parts, in the order in which they are built.
  Datasets data_;
  OptimizerSchedules schedules_;
  RunFingerprint fingerprint_;  // taken before the strategy shards the module
  Strategy& strategy_;
  StrategyTraits traits_;
  TrainerState state_;
  CallState call_state_;
  std::optional<ScriptSwitchesOff> exact_script_;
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
  Validator validator_;
  CheckpointConnector connector_;
  std::unique_ptr<Checkpointer> checkpointer_;
};

}  // namespace etude::detail
