// What the ranks agree on between updates: stopping, validating and saving.
#pragma once

#include <optional>

#include "etude/loop/training_loop.hpp"

namespace etude::detail {

inline void TrainingLoop::sync_control() {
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

inline void TrainingLoop::after_update() {
  if (!state_.open.after_update || cancelled() || (validation_due() && control_.epoch_goes_on() && !validate())) {
    return;
  }
  state_.open.after_update = false;
  save_if_due(control_.epoch_goes_on() ? SavePoint::update : SavePoint::last_update);
}

inline bool TrainingLoop::validate(bool scheduled) {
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

inline std::optional<Metrics> TrainingLoop::validate_aside(const WeightReader& read, WeightsSource source) {
  std::optional<Metrics> scores = components_.validate_aside(validator_, read, source);
  if (!scores) {
    call_state_.status = Status::cancelled;
  }
  return scores;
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
