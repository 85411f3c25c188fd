// The steps within an update.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "etude/loop/training_loop.hpp"
#include "etude/loop/update/gradient_hook.hpp"

namespace etude::detail {

inline bool TrainingLoop::takes_another(BatchPrefetcher& batches) const {
  if (accumulator_.micro_batches() == 0) {
    return batches.more();  // as this rank has told the other ranks
  }
  const bool more = !components_.stop.stop_requested() && batches.more();
  return traits_.stop_with_shortest ? communicator_.all_reduce_and(more, Topic::batch) : more;
}

inline void TrainingLoop::read_previous_step() {
  try {
    metrics_.read_pending_step();
  } catch (const Error&) {
    guard_.buffers().restore();  // the previous update has ended the run, so the present update must leave no trace
    throw;
  }
}

inline void TrainingLoop::before_optimizer_step(ScaledGradients& gradients, const ReducedWindow& window) {
  guard_.observe_gradients(metrics_.next_update(), /*skipped_layers=*/!window.expects_gradient);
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

inline void TrainingLoop::end_update(const AccumulationWindow& sums, PendingStep step, std::vector<double> rates) {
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

}  // namespace etude::detail
