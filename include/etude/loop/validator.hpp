// A validation within a run: its hooks, the EMA in place of the weights, and early stopping.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "etude/loop/datasets.hpp"
#include "etude/loop/evaluator.hpp"
#include "etude/loop/guard/module_guard.hpp"
#include "etude/loop/guard/weight_swap.hpp"
#include "etude/loop/metrics/metrics_aggregator.hpp"
#include "etude/loop/weight_selector.hpp"

namespace etude::detail {

class Validator {
 public:
  Validator(const Components& components, const Datasets& data, const UnreadableUtterances& unreadable, Run& run,
            TrainerState& state, ModuleGuard& guard, WeightEma& ema, MetricsAggregator& metrics, RankZeroLogger& logger,
            const Strategy& strategy, WeightSelector& selector)
      : components_(components),
        data_(data),
        unreadable_(unreadable),
        run_(run),
        state_(state),
        guard_(guard),
        ema_(ema),
        metrics_(metrics),
        logger_(logger),
        strategy_(strategy),
        selector_(selector) {}

  /// Call after any resume.
  void begin_fit(bool saves, bool may_stop) {
    saves_ = saves;
    const EarlyStopping& rule = run_.options().early_stopping;
    state_.early_stopper.watch(rule);
    if (state_.early_stopper.exhausted(rule) && may_stop) {
      run_.request_stop();
    }
  }

  /// Collective. Only a `scheduled` validation counts for early stopping. `may_stop` is false once the run is ending.
  /// Gives false if the validation has been cancelled.
  bool run(bool scheduled, bool may_stop) {
    guard_.synchronize(state_.lead_rank);
    const bool averaged = ema_.apply();
    bool whole = false;
    try {
      if (averaged) {
        guard_.all_gather_weights();
      }
      const std::string edited_early = begin(averaged);
      whole = score();
      if (whole && scheduled) {
        check_patience(may_stop);
      }
      if (whole) {
        end(averaged, edited_early);
      }
    } catch (...) {
      ema_.withdraw();
      throw;
    }
    if (ema_.withdraw()) {
      guard_.all_gather_weights();
    }
    guard_.share_buffers(state_.lead_rank);
    return whole;
  }

  /// Collective. The metrics of the weights that `read` gives, or of the present weights if `read` is empty. The
  /// weights compete, but nothing is counted or reported, and no hook is called. A cancelled validation gives no
  /// metrics.
  std::optional<Metrics> run_aside(const WeightReader& read, WeightsSource source) {
    set_activity(run_.world(), "validation");
    guard_.synchronize(state_.lead_rank);
    guard_.tell_model_of_updates();
    WeightSwap swap(strategy_, components_.module, run_.world());
    std::optional<Metrics> metrics;
    try {
      if (read) {
        swap.load(read);
        guard_.all_gather_weights();
      }
      const std::vector<Report> reports = evaluate();
      guard_.check(ModuleGuard::Editor::model);
      if (!reports.empty()) {
        metrics = combined_report(reports).metrics;
        if (source == WeightsSource::initial) {
          selector_.enter_initial(*metrics);
        } else {
          selector_.enter_average(*metrics);
        }
      }
    } catch (...) {
      swap.restore();
      throw;
    }
    swap.restore();
    guard_.all_gather_weights();
    return metrics;
  }

  /// `weight` names a weight that a callback has edited since it was scored, or is empty.
  void warn_of_late_edit(const std::string& weight) {
    if (saves_ && !weight.empty() && !std::exchange(told_of_late_edit_, true)) {
      run_.tell({.kind = NoticeKind::warning,
                 .message = "a callback has edited '" + weight + "' between a validation and its save, so the best " +
                            "checkpoints hold other weights than were scored: make the edit in on_validation_begin " +
                            "or on_epoch_begin"});
    }
  }

 private:
  std::vector<Report> evaluate() const {
    return evaluate_sets(components_, data_.valid(), data_.infos().subspan(1), logger_, unreadable_,
                         run_.options().seed);
  }

  /// Gives the name of a weight that a callback has edited. A checkpoint lacks the edits of a running average, so a
  /// validation of the average begins afresh after a resume.
  std::string begin(bool averaged) {
    guard_.tell_model_of_updates();
    if (std::exchange(state_.open.validation, true) && !averaged) {
      guard_.repeat(components_.hooks.on_validation_resume);
      return "";
    }
    return guard_.call(components_.hooks.on_validation_begin);
  }

  /// Gives false, and changes nothing, if the validation has been cancelled.
  bool score() {
    guard_.buffers().take();
    std::vector<Report> reports = evaluate();
    guard_.check(ModuleGuard::Editor::model);
    if (reports.empty()) {
      guard_.buffers().restore();
      return false;
    }
    for (Report& report : reports) {
      report = metrics_.with_position(std::move(report));
    }
    state_.open.validation = false;
    ++state_.validations;
    state_.valid = combined_report(reports);
    selector_.enter_own(state_.valid->metrics);
    if (const BestScore& best = state_.best; state_.valid->metrics.contains(best.metric)) {
      const auto own =
          std::ranges::find_if(reports, [&](const Report& set) { return best.metric.starts_with(set.name + "/"); });
      (own != reports.end() ? *own : reports.front()).best = best;
    }
    for (const Report& report : reports) {
      logger_.report(report);
    }
    return true;
  }

  void end(bool averaged, const std::string& edited_early) {
    const std::string edited_late = guard_.call(components_.hooks.on_validation_end);
    if (averaged) {
      warn_of_lost_edit(std::max(edited_early, edited_late));
    } else {
      warn_of_late_edit(edited_late);
    }
    metrics_.report_logged(Span::valid);
  }

  void check_patience(bool may_stop) {
    const EarlyStopping& rule = run_.options().early_stopping;
    if (rule.patience > 0 && state_.early_stopper.observe(rule, state_.valid->metrics) && may_stop) {
      run_.tell({.message = concat("stopping: '", rule.metric, "' has not improved in ", state_.early_stopper.waited,
                                   " validations")});
      run_.request_stop();
    }
  }

  void warn_of_lost_edit(const std::string& weight) {
    if (!weight.empty() && !std::exchange(told_of_lost_edit_, true)) {
      run_.tell(
          {.kind = NoticeKind::warning,
           .message = "a validation's callback has edited '" + weight + "' while the model held the running " +
                      "average, so training will not see that: make the edit in on_update_begin or on_epoch_end"});
    }
  }

  const Components& components_;
  const Datasets& data_;
  const UnreadableUtterances& unreadable_;
  Run& run_;
  TrainerState& state_;
  ModuleGuard& guard_;
  WeightEma& ema_;
  MetricsAggregator& metrics_;
  RankZeroLogger& logger_;
  const Strategy& strategy_;
  WeightSelector& selector_;
  bool saves_ = false;
  bool told_of_lost_edit_ = false;
  bool told_of_late_edit_ = false;
};

}  // namespace etude::detail
