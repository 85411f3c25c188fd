// How a run starts: its checks, its resume, and what it says of itself.
#pragma once

#include "etude/loop/training_loop.hpp"

namespace etude::detail {

inline void TrainingLoop::begin_fit() {
  call_state_.validates = !valid_.empty();
  call_state_.saves = components_.make_checkpointer != nullptr;
  logger_.hold();
  if (call_state_.saves) {
    checkpointer_ = components_.make_checkpointer(run_, *this);
  }
  if (const std::optional<BestScore> kept = checkpointer_ ? checkpointer_->best_score() : std::nullopt) {
    state_.best = *kept;
  } else {
    watch_best(state_.best, {options_.early_stopping.metric, options_.early_stopping.better});
  }
  state_.early_stopper.watch(options_.early_stopping);
  if (state_.early_stopper.exhausted(options_.early_stopping) && may_update()) {
    run_.request_stop();
  }
  for (const DatasetInfo& info : all_data()) {
    call_state_.rejected_utterances += count_of(info.rejects);
    unreadable_.add_known(info.unreadable);
  }
  if (const std::string edited = call_hook(hooks_.on_fit_begin); call_state_.resumed && !edited.empty()) {
    run_.tell(
        {.kind = NoticeKind::warning,
         .message = concat("a callback's on_fit_begin has edited '", edited, "' after the checkpoint was loaded, ",
                           "so this run differs from one that was never stopped: if that edit is meant only for ",
                           "a fresh start, leave it out when run.resumed()")});
  }
  logger_.release();
  notify(changes_.begin());
  describe_run();
  sync_control();
  metrics_.skip_time();
}

inline RunFingerprint TrainingLoop::checked_fingerprint() const {
  if (valid_.empty() && options_.early_stopping.patience > 0) {
    throw InputError("early stopping needs validation data: pass some to fit, or set its patience to 0");
  }
  if (valid_.empty() && !schedules_.watchers().empty()) {
    throw InputError(
        concat("the scheduler watches '", schedules_.watchers().front()->metric(), "': pass validation data to fit"));
  }
  RunFingerprint fingerprint = run_fingerprint(components_.module, communicator_.size(), options_, all_data());
  require_same_run(communicator_, fingerprint, options_, components_.make_checkpointer != nullptr);
  return fingerprint;
}

inline void TrainingLoop::tell_plan() const {
  if (communicator_.rank() == 0 && !hooks_.on_plan.empty()) {
    RunPlan plan = plan_of(components_, train_, valid_, state_.progress, options_);
    plan.resumed = resumed_from_;
    if (train_info_.sharding == DataSharding::per_rank) {  // the other ranks are taken to have as much
      const DataSize own = plan.train;
      for (int rank = 1; rank < communicator_.size(); ++rank) {
        plan.train = plan.train + own;
      }
    }
    hooks_.on_plan(plan);
  }
}

inline void TrainingLoop::describe_run() {
  if (!traits_.description.empty()) {
    logger_.notify({.message = traits_.description});
  }
  if (const std::string& warning = WorldAccess::warning(world()); !warning.empty()) {
    logger_.notify({.kind = NoticeKind::warning, .message = warning});
  }
  notify(describe_parameters(components_.module, schedules_, state_.base_rates));
  if (components_.optimizer.needs_closure() && (options_.grad_clip > 0 || options_.grad_noise.scale > 0)) {
    logger_.notify({.message = "L-BFGS needs the loss's true gradient, so grad_clip and grad_noise have no effect"});
  }
  if (call_state_.resumed && !interrupted() && !has_epochs_left()) {
    logger_.notify({.message = "this run has reached its end already: to go on, raise max_epoch or max_update"});
  }
  if (call_state_.resumed && !data_changed_) {
    return;
  }
  for (const DatasetInfo& info : all_data()) {
    notify(notices_of(info));
  }
}

}  // namespace etude::detail
