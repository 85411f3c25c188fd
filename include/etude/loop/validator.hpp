// A validation within a run: its hooks, the EMA in place of the weights, the best score, and early stopping.
#pragma once

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <string>
#include <utility>
#include <vector>

#include "etude/loop/datasets.hpp"
#include "etude/loop/evaluator.hpp"
#include "etude/loop/guard/module_guard.hpp"
#include "etude/loop/guard/weight_swap.hpp"
#include "etude/loop/metrics/metrics_aggregator.hpp"
#include "etude/loop/soundness.hpp"

namespace etude::detail {

class Validator {
 public:
  Validator(const Components& components, const Datasets& data, const UnreadableUtterances& unreadable, Run& run,
            TrainerState& state, ModuleGuard& guard, WeightEma& ema, MetricsAggregator& metrics, RankZeroLogger& logger,
            const Strategy& strategy, const Soundness& soundness)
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
        soundness_(soundness) {}

  /// Call after any resume. The checkpointer, which may be null, chooses the metric of the best score if it ranks.
  void begin_fit(const Checkpointer* checkpointer, bool may_stop) {
    saves_ = checkpointer != nullptr;
    const EarlyStopping& rule = run_.options().early_stopping;
    BestScore& best = state_.best;
    if (const std::optional<BestScore> kept = saves_ ? checkpointer->best_score() : std::nullopt) {
      best = *kept;
    } else if (best.metric != rule.metric || best.better != rule.better || !best.value) {
      best = {rule.metric, rule.better};
    }
    state_.early_stopper.watch(rule);
    if (state_.early_stopper.exhausted(rule) && may_stop) {
      run_.request_stop();
    }
  }

  /// Collective. Only a `scheduled` validation counts for early stopping. `may_stop` is false once the run is ending.
  void run(bool scheduled, bool may_stop) {
    guard_.synchronize(state_.lead_rank);
    const bool averaged = ema_.apply();
    try {
      if (averaged) {
        guard_.all_gather_weights();
      }
      guard_.tell_model_of_updates();
      const std::string edited_early = guard_.call(components_.hooks.on_validation_begin);
      score();
      if (scheduled) {
        check_patience(may_stop);
      }
      const std::string edited_late = guard_.call(components_.hooks.on_validation_end);
      if (averaged) {
        warn_of_lost_edit(std::max(edited_early, edited_late));
      } else {
        warn_of_late_edit(edited_late);
      }
      metrics_.report_logged(Span::valid);
    } catch (...) {
      ema_.withdraw();
      throw;
    }
    if (ema_.withdraw()) {
      guard_.all_gather_weights();
    }
    guard_.share_buffers(state_.lead_rank);
  }

  /// Collective. The metrics of the weights that `read` gives, or of the present weights if `read` is empty. Nothing is
  /// counted or reported, and no hook is called.
  Metrics run_aside(const WeightReader& read) {
    set_activity(run_.world(), "validation");
    guard_.synchronize(state_.lead_rank);
    guard_.tell_model_of_updates();
    WeightSwap swap(strategy_, components_.module, run_.world());
    Metrics metrics;
    try {
      if (read) {
        swap.load(read);
        guard_.all_gather_weights();
      }
      metrics = combined_report(evaluate()).metrics;
      guard_.check(ModuleGuard::Editor::model);
    } catch (...) {
      swap.restore();
      throw;
    }
    swap.restore();
    guard_.all_gather_weights();
    return metrics;
  }

  /// Takes the metrics of the pretrained weights, which each later validation has to beat.
  void set_initial_scores(const Metrics& metrics) {
    state_.initial_scores = metrics;
    state_.best.value = score_in(metrics, state_.best.metric);
    std::vector<std::string> items;
    for (const auto& [name, value] : metrics) {
      items.push_back(concat(name, " ", std::setprecision(4), value));
    }
    logger_.notify({.message = "before the first update, the pretrained weights have " + list_of(items, items.size())});
  }

  /// For a run whose checkpoint policy does not choose between the pretrained weights and the run's own.
  void warn_unless_improved() const {
    const BestScore& best = state_.best;
    const std::optional<double> initial = score_in(state_.initial_scores.value_or(Metrics{}), best.metric);
    if (initial && state_.valid && !state_.initial_weights_kept && !beats(best.value, initial, best.better)) {
      logger_.warn(concat("no validation has beaten the pretrained weights, whose ", best.metric, " was ", *initial,
                          ": go on using those, and try a lower learning rate"));
    }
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

  void score() {
    std::vector<Report> reports = evaluate();
    for (Report& report : reports) {
      report = metrics_.with_position(std::move(report));
    }
    guard_.check(ModuleGuard::Editor::model);
    ++state_.validations;
    state_.valid = combined_report(reports);
    update_best(state_.valid->metrics, reports);
    for (const Report& report : reports) {
      logger_.report(report);
    }
  }

  /// Marks the report of the set that has the metric.
  void update_best(const Metrics& metrics, std::vector<Report>& sets) {
    BestScore& best = state_.best;
    if (!metrics.contains(best.metric)) {
      return;
    }
    const std::optional<double> value = score_in(metrics, best.metric);
    best.is_new = beats(value, best.value, best.better) && soundness_.fault_in_figures().empty();
    if (best.is_new) {
      best.value = value;
    }
    const auto own =
        std::ranges::find_if(sets, [&](const Report& set) { return best.metric.starts_with(set.name + "/"); });
    (own != sets.end() ? *own : sets.front()).best = best;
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
  const Soundness& soundness_;
  bool saves_ = false;
  bool told_of_lost_edit_ = false;
  bool told_of_late_edit_ = false;
};

}  // namespace etude::detail
