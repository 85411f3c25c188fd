// The steps around an epoch, and those that end the run.
#pragma once

#include "etude/loop/training_loop.hpp"

namespace etude::detail {

inline BatchPrefetcher TrainingLoop::begin_epoch() {
  set_activity(world(), "the start of epoch ", run_.epoch());
  Progress& progress = state_.progress;
  if (progress.batches == 0) {
    state_.max_local_batches = 0;
    state_.epoch = {};
    unused_.begin_epoch();
    call_hook(hooks_.on_epoch_begin);
  } else {
    repeat_epoch_hook();
  }
  const Stopwatch watch;
  const DataSource::BeforeDraw seed_source = [this](std::int64_t index) { seed(Draw::source, index); };
  train_.set_epoch(options_.seed, progress.epochs, seed_source);
  const std::optional<std::int64_t> size = train_.size();
  clock_.add_data_wait(watch.seconds());
  const int sources = train_info_.sharding == DataSharding::per_rank ? communicator_.size() : 1;
  progress.batches_in_epoch = size ? std::optional(*size * sources) : std::nullopt;
  if (!std::exchange(told_of_schedule_, true)) {
    tell_plan();
    notify(describe_schedules(schedules_, progress, options_, communicator_.size()));
  }

  const bool keeps_batches =
      (train_.has_loss_terms || components_.optimizer.needs_closure()) && options_.accum_grad > 1;
  BatchPrefetcher batches(
      train_, world(), {train_info_.sharding, progress.batches, state_.max_local_batches, keeps_batches, seed_source},
      clock_);
  sync_control(batches.more());
  if (progress.batches == 0) {
    state_.lead_rank = control_.first_rank_with_data();
  }
  return batches;
}

inline void TrainingLoop::repeat_epoch_hook() {
  if (hooks_.on_epoch_resume.empty()) {
    return;
  }
  const ModuleSnapshot saved(monitor_.weights(), monitor_.buffers(), !traits_.weights_move);
  const std::vector<bool> modes = components_.module.modes();
  if (!call_hook(hooks_.on_epoch_resume).empty()) {
    saved.restore_values(monitor_.weights());
  }
  saved.restore_values(monitor_.buffers());
  if (changes_.loaded()) {
    saved.restore_freezing(monitor_.weights());
    components_.module.set_modes(modes);
  }
  monitor_.accept();
}

inline void TrainingLoop::report_epoch(BatchPrefetcher& batches) {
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
  review_unused();
  state_.train = metrics_.epoch_report();
  logger_.report(*state_.train);
}

inline void TrainingLoop::end_epoch() {
  for (AnyScheduler* scheduler : schedules_.watchers()) {
    scheduler->observe(metric_for("the scheduler", state_.valid.value().metrics, scheduler->metric()));
  }
  const std::string edited = call_hook(hooks_.on_epoch_end);
  if (!valid_.empty() && !ema_.enabled()) {
    warn_of_edit_after_validation(edited);
  }
  metrics_.report_logged(Span::epoch);
  ++state_.progress.epochs;
  state_.progress.batches = 0;
  sync_control();
}

inline Summary TrainingLoop::end_fit() {
  set_activity(world(), "the end of the run");
  metrics_.all_reduce();
  // Otherwise an epoch's report has covered the last updates, or the next one of a resumed run will.
  if (state_.progress.batches > 0 && call_state_.status != Status::preempted) {
    if (options_.log_interval > 0) {
      metrics_.report_interval();
    }
    metrics_.report_leftover_logged();
    review_unused();
  }
  if (const Progress& made = state_.progress; made.updates == 0 && made.skipped_updates > 0) {
    logger_.notify({.kind = NoticeKind::warning,
                    .message = "the run has skipped each of its updates, so the model has not been trained at all"});
  }
  save_if_due(SavePoint::end);
  synchronize();
  if (ema_.apply()) {
    all_gather_weights();
  }
  call_.finish_strategy();
  hooks_.on_fit_end(run_);
  metrics_.report_logged(Span::epoch);
  if (checkpointer_) {
    checkpointer_->close();
  }
  Summary summary = run_.summary();
  summary.weights = checkpointer_ ? checkpointer_->weights_file() : "";
  if (communicator_.rank() == 0) {
    hooks_.on_summary(summary);
  }
  return summary;
}

}  // namespace etude::detail
