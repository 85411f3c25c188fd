// What a checkpoint takes from the loop, and gives back to it.
#pragma once

#include "etude/loop/training_loop.hpp"

namespace etude::detail {

inline RunState TrainingLoop::capture_state() {
  metrics_.all_reduce();
  metrics_.count_time();
  synchronize();
  state_.seconds += call_state_.watch.lap();
  RunState saved = component_state().capture();
  save_trainer_state(state_, saved.values);
  saved.values["identity"] = fingerprint_;
  saved.values["module_changes"] = changes_.save();
  saved.values["unused_parameters"] = unused_.save();
  return saved;
}

inline void TrainingLoop::restore_state(const SavedState& saved, bool allow_changed_data) {
  ResumeValidator validator(fingerprint_, components_.module, saved, allow_changed_data);
  validator.compare_rates(state_.base_rates, saved);
  const std::vector<std::string> more_warnings = component_state().restore(saved);
  all_gather_weights();
  load_trainer_state(saved.values(), state_);
  changes_.load(saved.values().value("module_changes", nlohmann::json::object()));
  unused_.load(saved.values().value("unused_parameters", nlohmann::json::object()));
  if (validator.validation_changed) {
    state_.valid.reset();
    state_.early_stopper = {};
    state_.best = {};
    schedules_.forget_scores(validator.warnings);
  }
  call_state_.resumed = true;
  call_state_.branched = saved.is_branch_point();
  data_changed_ = validator.data_changed;
  state_.progress.batches = data_changed_ ? 0 : state_.progress.batches;
  state_.lead_rank = std::min(state_.lead_rank, communicator_.size() - 1);
  resumed_from_ = concat("resuming from ", saved.place(), " in epoch ", run_.epoch(), ", after ",
                         state_.progress.updates, " updates");
  logger_.notify({.message = resumed_from_});
  for (const auto& warnings : {validator.warnings, more_warnings}) {
    for (const std::string& warning : warnings) {
      logger_.notify({.kind = NoticeKind::warning, .message = warning});
    }
  }
}

inline void TrainingLoop::save_if_due(SavePoint point) {
  if (control_.take(ControlSync::kPreempt) && has_epochs_left()) {
    call_state_.status = Status::preempted;
  }
  if (checkpointer_) {
    const TraceSpan span("etude::checkpoint");
    checkpointer_->save_if_due(point, control_.take(ControlSync::kSave));
  }
}

}  // namespace etude::detail
