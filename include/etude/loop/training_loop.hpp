// The driver of one call to `fit`. It builds the parts, and has the steps of the algorithm in trainer.hpp.
#pragma once

#include <iomanip>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "etude/core/detail/check_fit_options.hpp"
#include "etude/loop/guard/frozen_statistics.hpp"
#include "etude/loop/kernel_agreement.hpp"
#include "etude/loop/resume/checkpoint_connector.hpp"
#include "etude/loop/run_plan.hpp"
#include "etude/loop/seed_watch.hpp"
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

  // The steps, in the order in which the algorithm takes them. All ranks take each step.

  void begin_fit() {
    logger_.hold();
    soundness_.note_constants();
    if (call_state_.saves) {
      checkpointer_ = components_.make_checkpointer(run_, connector_);
    }
    selector_.begin_fit(checkpointer_.get());
    validator_.begin_fit(call_state_.saves, may_update());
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
    } else if (is_on(options_.guard) && !cancelled() && state_.initial_scores.value_or(Metrics{}).empty()) {
      throw InputError(
          "the guard has no baseline on the new validation data, since the run's starting weights are gone: put "
          "model.pt.initial back, or turn the guard off");
    }
    sync_control();
    metrics_.skip_time();
  }

  void validate_pretrained() {
    const bool pretrained = is_pretrained(components_, options_);
    state_.pretrained = pretrained && !has_random_parts(components_);
    if (!run_.validates() || (!pretrained && !is_on(options_.guard))) {
      return;
    }
    const std::optional<Metrics> scores = validate_aside({}, WeightsSource::initial);
    metrics_.skip_time();
    if (!scores) {
      unstarted_ = true;
      return;
    }
    std::vector<std::string> items;
    for (const auto& [name, value] : *scores) {
      items.push_back(concat(name, " ", std::setprecision(4), value));
    }
    logger_.notify({.message = "before the first update, the pretrained weights have " + list_of(items, items.size())});
    state_.initial_weights_kept =
        checkpointer_ ? checkpointer_->save_initial_weights(*scores) : state_.kept.has_value();
  }

  std::optional<Metrics> validate_aside(const WeightReader& read, WeightsSource source) {
    std::optional<Metrics> scores = components_.validate_aside(validator_, read, source);
    if (!scores) {
      call_state_.status = Status::cancelled;
    }
    return scores;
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
    if (run_.resumed() && !interrupted() && !has_work_left()) {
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
    if (!std::exchange(state_.open.epoch, true) && progress.batches == 0) {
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
    BatchPrefetcher batches(train, world_,
                            {data_.train_sharding(), progress.batches, state_.max_local_batches, keeps_batches,
                             seed_source, components_.stop},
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
    if (accumulator_.micro_batches() == 0) {
      return batches.more();  // as this rank has told the other ranks
    }
    const bool more = !components_.stop.stop_requested() && batches.more();
    return traits_.stop_with_shortest ? communicator_.all_reduce_and(more, Topic::batch) : more;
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
    best_.follow_trainable();
    if (!hooks_.on_before_optimizer_step.empty()) {
      call_on_whole_gradients(gradients, strategy_, communicator_, components_.precision.loss_scale().defined(),
                              [this](const Gradients& whole) {
                                hooks_.on_before_optimizer_step(run_, whole);
                                guard_.check(ModuleGuard::Editor::callback);
                              });
    }
  }

  void end_update(const AccumulationWindow& sums, PendingStep step, std::vector<double> rates) {
    state_.open.update = false;
    state_.open.after_update = true;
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
    seed_watch_.check(logger_);
    if (guard_.replicas().has_edits()) {
      control_.request(ControlSync::kCompareWeights);
    }
    if (kernels_.has_news()) {
      control_.request(ControlSync::kAgreeOnKernels);
    }
    if (components_.stop.stop_requested()) {
      control_.request(ControlSync::kCancel);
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
    if (control_.take(ControlSync::kCancel) && !interrupted() && state_.progress.epochs < options_.max_epoch) {
      call_state_.status = Status::cancelled;
    }
  }

  /// Validates and saves, where those are due.
  void after_update() {
    if (!state_.open.after_update || cancelled() || (validation_due() && control_.epoch_goes_on() && !validate())) {
      return;
    }
    state_.open.after_update = false;
    save_if_due(control_.epoch_goes_on() ? SavePoint::update : SavePoint::last_update);
  }

  /// A validation that only `max_update` called for is not `scheduled`: a longer run would not have validated there.
  /// Gives false if the validation has been cancelled.
  bool validate(bool scheduled = true) {
    if (!run_.validates()) {
      return true;
    }
    set_activity(world_, "validation");
    metrics_.all_reduce();
    metrics_.count_time();
    const bool whole = components_.validate(validator_, scheduled, may_update());
    if (!whole) {
      call_state_.status = Status::cancelled;
    }
    sync_control();
    metrics_.skip_time();
    return whole;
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
    state_.open.after_update = true;  // until the epoch has ended
    if (std::exchange(state_.open.epoch_reported, true)) {
      return;
    }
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
    state_.open = {};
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
      const std::string place = sound.empty() && state_.kept ? "the module" : sound.string();
      throw Error(concat(
          "the run has failed: ", fault, ". ",
          place.empty() ? "It leaves no weights to use" : "The best weights from before the failure are in " + place));
    }
    if (state_.progress.updates == 0 && state_.progress.skipped_updates > 0) {
      logger_.warn("the run has skipped each of its updates, so the model has not been trained at all");
    }
    selector_.warn_unless_improved(call_state_.saves);
  }

  Summary end_fit() {
    set_activity(world_, "the end of the run");
    metrics_.all_reduce();
    // Otherwise an epoch's report has covered the last updates, or a resumed run's next report will.
    if (state_.progress.batches > 0 && !(suspended() && call_state_.saves)) {
      if (options_.log_interval > 0) {
        metrics_.report_interval();
      }
      metrics_.report_leftover_logged();
      guard_.warn_of_unused();
    }
    if (!unstarted_) {
      save_if_due(SavePoint::end);
    }
    if (!suspended()) {
      require_sound_ending();
    }
    guard_.synchronize(state_.lead_rank);
    call_state_.restored_best = best_.restore();
    if (call_state_.restored_best || ema_.apply()) {
      guard_.all_gather_weights();
    }
    if (call_state_.restored_best) {
      strategy_.synchronize(state_.lead_rank);  // each rank's copy has the buffers as its validation left them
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
