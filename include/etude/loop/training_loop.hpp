// One call to `fit`: builds the parts, and declares the steps that the algorithm in trainer.hpp takes. They are defined
// in steps/.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "etude/loop/best_score.hpp"
#include "etude/loop/dataset_info.hpp"
#include "etude/loop/evaluator.hpp"
#include "etude/loop/guard/module_changes.hpp"
#include "etude/loop/guard/module_monitor.hpp"
#include "etude/loop/guard/module_snapshot.hpp"
#include "etude/loop/guard/unused_parameters.hpp"
#include "etude/loop/resume/component_state.hpp"
#include "etude/loop/resume/resume_validator.hpp"
#include "etude/loop/run_plan.hpp"
#include "etude/loop/run_view.hpp"
#include "etude/loop/start.hpp"
#include "etude/loop/update/dropped.hpp"
#include "etude/loop/update/gradient_accumulator.hpp"
#include "etude/loop/update/gradient_hook.hpp"
#include "etude/loop/update/weight_ema.hpp"

namespace etude::detail {

class TrainingLoop {
 public:
  /// Collective.
  TrainingLoop(Components& components, CollectiveCall& call, const DataSource& train,
               const std::vector<DataSource>& valid, const FitOptions& options)
      : components_(components),
        hooks_(components.hooks),
        call_(call),
        logger_(call.logger()),
        communicator_(components.world),
        options_(check(options)),
        train_(train),
        valid_(valid),
        train_info_(all_gather_training_info(train, options_.accum_grad, communicator_)),
        valid_info_(all_gather_info(valid, communicator_)),
        schedules_(components.optimizer, components.scheduler),
        fingerprint_(checked_fingerprint()),
        strategy_(start_training(components, schedules_, call)),
        traits_(strategy_.traits()),
        state_{.base_rates = components.optimizer.base_rates()},
        torch_(world().device(), options_.deterministic),
        mode_(components.module, /*training=*/true),
        clock_(world().device()),
        replicas_(components.module.parameters(), strategy_, world()),
        monitor_(components.module, strategy_, replicas_, communicator_.size()),
        changes_(components.module, monitor_.weights()),
        unused_(monitor_.weights()),
        buffers_(monitor_.buffers()),
        ema_(options_.running_average, strategy_.parameters(), state_.progress.updates),
        unreadable_(options_.max_unreadable, state_.unreadable, logger_),
        accumulator_(strategy_, components.precision, world(), buffers_, clock_, state_.reference_weight,
                     {.accum_grad = options_.accum_grad,
                      .optimizers = schedules_.size(),
                      .needs_closure = components.optimizer.needs_closure(),
                      .graphs = options_.graphs,
                      .before_batch = [this](const BatchInfo& batch) { unreadable_.require_allowed(batch.unreadable); },
                      .seed = [this](std::int64_t index) { seed(Draw::training, index); },
                      .tell = [this](const Notice& notice) { logger_.notify_from_rank(notice); },
                      .after_forward = [this] { check_module(Editor::model); },
                      .after_backward = [this] { monitor_.accept(); }}),
        stepper_(strategy_, components.optimizer, components.precision, buffers_, clock_, options_, world().device()),
        metrics_(state_, options_, world(), logger_, unreadable_, clock_,
                 {.optimizers = schedules_.size(), .min_loss_scale = components.precision.min_loss_scale}),
        control_(logger_, traits_.stop_with_shortest),
        run_(options_, world(), components.module, state_, call_state_, metrics_, control_, logger_) {
    ema_.follow_buffers(monitor_.buffers());
    if (world().device().is_cpu()) {  // where a resumed run has to be exact
      exact_script_.emplace(components.module, components.precision, world().device());
    }
  }

  /// These two are defined in trainer.hpp.
  Summary run();
  void update(BatchPrefetcher& batches);

  /// Collective. What StateAccess offers a checkpoint policy.
  RunState capture_state();
  void restore_state(const SavedState& saved, bool allow_changed_data);

 private:
  using Editor = ModuleMonitor::Editor;

  const World& world() const { return communicator_.world(); }

  /// Whether a stop was asked for, as opposed to a limit being reached.
  bool interrupted() const { return call_state_.status != Status::finished; }
  /// The metrics have read any step that could reach `max_update`.
  bool may_update() const {
    return !interrupted() && (options_.max_update == 0 || state_.progress.updates < options_.max_update);
  }
  bool has_epochs_left() const { return may_update() && state_.progress.epochs < options_.max_epoch; }
  bool validation_due() { return !valid_.empty() && metrics_.every(options_.validate_interval); }

  /// Whether `max_update` has left weights that no validation has seen.
  bool needs_last_validation() const {
    return !valid_.empty() && !interrupted() && (!state_.valid || state_.valid->updates != state_.progress.updates);
  }

  // The steps, in the order in which the algorithm takes them. All are collective.

  void begin_fit();
  BatchPrefetcher begin_epoch();

  /// Callbacks without state hear of the epoch again. What they did to the module then is in the checkpoint already.
  void repeat_epoch_hook();
  void begin_update();

  /// Whether this rank takes another batch into the window.
  bool takes_another(BatchPrefetcher& batches) const;
  void read_previous_step();
  void before_optimizer_step(ScaledGradients& gradients);
  void end_update(const AccumulationWindow& sums, PendingStep step, std::vector<double> rates);

  /// `has_data` says whether this rank has another batch, where that may have changed.
  void sync_control(std::optional<bool> has_data = {});

  /// A validation that only `max_update` called for is not `scheduled`, and does not count for early stopping: a longer
  /// run would not have made it.
  void validate(bool scheduled = true);
  void evaluate(bool scheduled, bool averaged);
  void save_if_due(SavePoint point);

  /// Reports the epoch's training, once its data has run out.
  void report_epoch(BatchPrefetcher& batches);
  void end_epoch();
  Summary end_fit();

  // What those steps share.

  std::vector<DatasetInfo> all_data() const {
    std::vector<DatasetInfo> all{train_info_};
    all.insert(all.end(), valid_info_.begin(), valid_info_.end());
    return all;
  }

  /// The run's fingerprint, once it is known to make sense, and to be the same on all ranks.
  RunFingerprint checked_fingerprint() const;
  void tell_plan() const;
  void describe_run();

  void notify(const std::vector<Notice>& notices) {
    std::ranges::for_each(notices, [this](const Notice& notice) { logger_.notify(notice); });
  }

  void warn_of_edit_after_validation(const std::string& weight);
  void warn_of_inexact_terms();

  void review_unused() {
    if (const std::optional<Notice> warning = unused_.review()) {
      logger_.notify(*warning);
    }
  }

  /// These two give the name of a weight that the user's code has edited, or nothing.
  std::string call_hook(const Hook<Run&>& hook) {
    hook(run_);
    return hook.empty() ? "" : check_module(Editor::callback);
  }

  std::string check_module(Editor editor) {
    std::string edited = monitor_.check(editor);
    if (monitor_.take_buffer_change()) {
      buffers_.follow(monitor_.buffers());
      ema_.follow_buffers(monitor_.buffers());
    }
    return edited;
  }

  /// Makes the ranks' modules equal, and checks that they are.
  void synchronize() {
    strategy_.synchronize(state_.lead_rank);
    monitor_.accept();
    replicas_.all_gather_weights();
    ema_.broadcast_buffers(state_.lead_rank, world());
  }

  ComponentState component_state() {
    return {components_.module, strategy_, components_.optimizer, ema_, components_.stateful, communicator_.rank()};
  }

  void all_gather_weights() {
    communicator_.barrier(Topic::weights);  // a rank that has failed says so here, where the others can hear it
    strategy_.all_gather_weights();
    monitor_.accept();
  }

  void seed(Draw draw, std::int64_t index) {
    torch_.seed(derive_seed(options_.seed, draw, state_.progress.epochs, index));
  }

  /// The count is exact, so a model that asks for it waits for the last step.
  void tell_model_of_updates() {
    if (components_.set_num_updates) {
      components_.set_num_updates(run_.updates());
      check_module(Editor::callback);
    }
  }

  // What the run is given.
  Components& components_;
  const Hooks& hooks_;
  CollectiveCall& call_;
  RankZeroLogger& logger_;
  Communicator communicator_;
  FitOptions options_;
  const DataSource& train_;
  const std::vector<DataSource>& valid_;

  // Its parts, in the order in which they are built.
  DatasetInfo train_info_;
  std::vector<DatasetInfo> valid_info_;
  OptimizerSchedules schedules_;
  RunFingerprint fingerprint_;
  Strategy& strategy_;
  StrategyTraits traits_;
  TrainerState state_;
  CallState call_state_;
  std::string resumed_from_;
  bool data_changed_ = false;
  bool told_of_schedule_ = false;
  bool told_of_lost_edit_ = false;
  bool told_of_late_edit_ = false;
  bool told_of_inexact_terms_ = false;
  std::optional<NoScriptOptimization> exact_script_;
  TorchState torch_;
  ModeScope mode_;
  PhaseClock clock_;
  ReplicaChecker replicas_;
  ModuleMonitor monitor_;
  ModuleChanges changes_;
  UnusedParameters unused_;
  BufferSnapshot buffers_;
  WeightEma ema_;
  UnreadableUtterances unreadable_;
  GradientAccumulator accumulator_;
  OptimizerStepper stepper_;
  MetricsAggregator metrics_;
  ControlSync control_;
  RunView run_;
  std::unique_ptr<Checkpointer> checkpointer_;
};

}  // namespace etude::detail

#include "etude/loop/steps/epoch.hpp"
#include "etude/loop/steps/start.hpp"
#include "etude/loop/steps/state.hpp"
#include "etude/loop/steps/update.hpp"
#include "etude/loop/steps/validation.hpp"
