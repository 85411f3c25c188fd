// The start and the end of an epoch.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/loop/run_plan.hpp"
#include "etude/loop/training_loop.hpp"

namespace etude::detail {

inline BatchPrefetcher TrainingLoop::begin_epoch() {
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

  const bool keeps_batches = (train.has_loss_terms || components_.optimizer.needs_closure()) && options_.accum_grad > 1;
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

inline void TrainingLoop::report_epoch(BatchPrefetcher& batches) {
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

inline void TrainingLoop::end_epoch() {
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

}  // namespace etude::detail
