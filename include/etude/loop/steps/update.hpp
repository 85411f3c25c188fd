// The steps around one update.
#pragma once

#include "etude/loop/training_loop.hpp"

namespace etude::detail {

inline void TrainingLoop::begin_update() {
  tell_model_of_updates();
  call_hook(hooks_.on_update_begin);
  changes_.require_ties();
}

inline bool TrainingLoop::takes_another(BatchPrefetcher& batches) const {
  if (traits_.stop_with_shortest && accumulator_.micro_batches() > 0) {
    return communicator_.all_reduce_and(batches.more(), Topic::batch);
  }
  return batches.more();
}

inline void TrainingLoop::read_previous_step() {
  try {
    metrics_.read_pending_step();
  } catch (const Error&) {
    buffers_.restore();  // the run has ended with that update, so this one leaves no trace
    throw;
  }
}

inline void TrainingLoop::before_optimizer_step(ScaledGradients& gradients) {
  unused_.observe(strategy_.gradients());
  if (metrics_.next_update() == UnusedParameters::kFirstUpdates) {
    review_unused();
  }
  ema_.before_step();
  if (!hooks_.on_before_optimizer_step.empty()) {
    call_on_whole_gradients(gradients, strategy_, communicator_, components_.precision.loss_scale().defined(),
                            [this](const Gradients& whole) {
                              hooks_.on_before_optimizer_step(run_, whole);
                              check_module(Editor::callback);
                            });
  }
}

inline void TrainingLoop::warn_of_inexact_terms() {
  const bool joins_batches = options_.accum_grad > 1 || communicator_.size() > 1;
  if (*train_.inexact_terms && joins_batches && !std::exchange(told_of_inexact_terms_, true)) {
    logger_.notify({.kind = NoticeKind::warning,
                    .message = "the terms of the loss do not each have their own weight, so an update differs from one "
                               "on its batches joined. Return what the module's step gives with its loss unchanged, "
                               "and give etude::with_term_weights a function that calls the module's term_weights on "
                               "the same inputs"});
  }
}

inline void TrainingLoop::end_update(const AccumulationWindow& sums, PendingStep step, std::vector<double> rates) {
  state_.progress.batches += sums.batches;
  state_.max_local_batches += sums.max_local_batches;
  if (traits_.synchronize_each_update) {
    strategy_.synchronize(state_.lead_rank);
  }
  monitor_.accept();
  if (const std::optional<Notice> warning = schedules_.review(rates, metrics_.next_update())) {
    logger_.notify(*warning);
  }
  warn_of_inexact_terms();
  const at::Tensor skip = step.skip();
  set_activity(world(), "the callbacks or the loading after update ", metrics_.next_update());
  metrics_.add(std::move(step), std::move(rates));
  if (metrics_.every(options_.log_interval)) {
    metrics_.report_interval();
  }
  call_hook(hooks_.on_update_end);
  if (skip.defined()) {
    ema_.observe(skip);
  }
}

inline void TrainingLoop::sync_control(std::optional<bool> has_data) {
  const TraceSpan span("etude::agreement");
  if (has_data) {
    control_.set_has_data(*has_data);
  }
  if (checkpointer_) {
    checkpointer_->poll();
  }
  if (replicas_.has_edits()) {
    control_.request(ControlSync::kCompareWeights);
  }
  metrics_.merge(control_.all_gather(metrics_.take_unmerged()));
  if (control_.take(ControlSync::kCompareWeights)) {
    replicas_.all_gather_edits();
  }
  if (control_.take(ControlSync::kStop) && !interrupted()) {
    call_state_.status = Status::early_stopped;
  }
}

}  // namespace etude::detail
