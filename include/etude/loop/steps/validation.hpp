// A validation within a run.
#pragma once

#include "etude/loop/training_loop.hpp"

namespace etude::detail {

inline void TrainingLoop::validate(bool scheduled) {
  if (valid_.empty()) {
    return;
  }
  set_activity(world(), "validation");
  metrics_.all_reduce();
  metrics_.count_time();
  synchronize();
  const bool averaged = ema_.apply();
  try {
    if (averaged) {
      all_gather_weights();
    }
    evaluate(scheduled, averaged);
  } catch (...) {
    ema_.withdraw();
    throw;
  }
  if (ema_.withdraw()) {
    all_gather_weights();
  }
  sync_control();
  metrics_.skip_time();
}

inline void TrainingLoop::evaluate(bool scheduled, bool averaged) {
  tell_model_of_updates();
  std::string edited = call_hook(hooks_.on_validation_begin);

  std::vector<Report> reports;
  for (std::size_t set = 0; set < valid_.size(); ++set) {
    Evaluator evaluator(components_.module, components_.precision, world(), logger_, unreadable_, options_.seed);
    reports.push_back(metrics_.with_position(evaluator.run(valid_[set], valid_info_[set], hooks_.on_progress)));
  }
  check_module(Editor::model);
  ++state_.validations;
  state_.valid = combined_report(reports);
  observe_best(state_.best, state_.valid->metrics, reports);
  std::ranges::for_each(reports, [this](const Report& report) { logger_.report(report); });

  const EarlyStopping& rule = options_.early_stopping;
  if (scheduled && rule.patience > 0 && state_.early_stopper.observe(rule, state_.valid->metrics) && may_update()) {
    run_.tell({.message = concat("stopping: '", rule.metric, "' has not improved in ", state_.early_stopper.waited,
                                 " validations")});
    run_.request_stop();
  }
  const std::string edited_late = call_hook(hooks_.on_validation_end);
  if (!averaged) {
    warn_of_edit_after_validation(edited_late);
  }
  edited = std::max(edited, edited_late);
  if (averaged && !edited.empty() && !std::exchange(told_of_lost_edit_, true)) {
    run_.tell({.kind = NoticeKind::warning,
               .message = "a validation's callback has edited '" + edited + "' while the model held the running " +
                          "average, so training will not see that: make the edit in on_update_begin or on_epoch_end"});
  }
  metrics_.report_logged(Span::valid);
}

inline void TrainingLoop::warn_of_edit_after_validation(const std::string& weight) {
  if (checkpointer_ && !weight.empty() && !std::exchange(told_of_late_edit_, true)) {
    run_.tell({.kind = NoticeKind::warning,
               .message = "a callback has edited '" + weight + "' between a validation and its save, so the best " +
                          "checkpoints hold other weights than were scored: make the edit in on_validation_begin " +
                          "or on_epoch_begin"});
  }
}

}  // namespace etude::detail
