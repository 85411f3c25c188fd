// The start and the end of a call to `fit`.
#pragma once

#include <filesystem>
#include <iomanip>
#include <optional>
#include <string>
#include <vector>

#include "etude/loop/run_plan.hpp"
#include "etude/loop/training_loop.hpp"

namespace etude::detail {

inline void TrainingLoop::begin_fit() {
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

inline void TrainingLoop::validate_pretrained() {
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
  state_.initial_weights_kept = checkpointer_ ? checkpointer_->save_initial_weights(*scores) : state_.kept.has_value();
}

inline void TrainingLoop::describe_run() {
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

inline void TrainingLoop::require_sound_ending() {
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

inline Summary TrainingLoop::end_fit() {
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

}  // namespace etude::detail
