// Decides which of the validated weights are the best: the ranking, the guard, and the copy in memory.
#pragma once

#include <iomanip>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/detail/ranking.hpp"
#include "etude/loop/best_weights.hpp"
#include "etude/loop/metrics/rank_zero_logger.hpp"
#include "etude/loop/soundness.hpp"
#include "etude/policy/checkpointer.hpp"

namespace etude::detail {

/// All ranks have the same metrics, and so decide alike. Each `enter` is called while the model has the weights.
class WeightSelector {
 public:
  WeightSelector(const FitOptions& options, TrainerState& state, BestWeights& copy, const Soundness& soundness,
                 RankZeroLogger& logger)
      : options_(options), state_(state), copy_(copy), soundness_(soundness), logger_(logger) {}

  /// Call after any resume. The checkpointer may be null.
  void begin_fit(const Checkpointer* checkpointer) {
    const EarlyStopping& rule = options_.early_stopping;
    const Criterion wanted = options_.ranking.value_or(Criterion{rule.metric, rule.better});
    BestScore& best = state_.best;
    if (const std::optional<BestScore> kept = checkpointer != nullptr ? checkpointer->best_score() : std::nullopt) {
      if (options_.ranking && (kept->metric != wanted.metric || kept->better != wanted.better)) {
        throw InputError(concat("the ranking by '", wanted.metric, "' is not the checkpoint policy's, by '",
                                kept->metric, "': leave it unset, or make it the policy's first criterion"));
      }
      best = *kept;
    } else if (best.metric != wanted.metric || best.better != wanted.better || !best.value) {
      best = {wanted.metric, wanted.better};
      best.value = score_in(state_.kept ? state_.kept->scores : Metrics{}, best.metric);
    }
    state_.guard = options_.guard;
  }

  /// The starting weights, which the run's own have to beat, and which are the guard's baseline.
  void enter_initial(const Metrics& scores) {
    const RegressionGuard& guard = options_.guard;
    if (is_on(guard)) {
      metric_for("the guard", scores, guard.metric);
      if (!score_in(scores, guard.metric)) {
        throw InputError(concat("the guard has no baseline, since the starting weights' '", guard.metric,
                                "' or their loss is not finite: check the utterances that the warnings name"));
      }
    }
    state_.initial_scores = scores;
    note_best(scores);
    keep_if_best({WeightsSource::initial, 0, scores});
  }

  /// Collective. The weights of the validation in `TrainerState::valid`.
  void enter_own(const Metrics& scores) {
    state_.best.is_new = false;
    require_ranked(scores);
    if (!admits(scores, concat("the weights after update ", state_.progress.updates)) ||
        !soundness_.fault_in_figures().empty()) {
      return;
    }
    state_.best.is_new = note_best(scores);
    const ModuleWeights own{WeightsSource::best, state_.progress.updates, scores};
    if (copy_.prefers(own, ranking()) && soundness_.fault().empty()) {
      copy_.keep(own);
    }
  }

  /// The checkpoint policy's average.
  void enter_average(const Metrics& scores) {
    if (admits(scores, "the average")) {
      keep_if_best({WeightsSource::average, state_.progress.updates, scores});
    }
  }

  /// For a run whose checkpoint policy does not choose between the pretrained weights and the run's own.
  void warn_unless_improved(bool saves) const {
    const BestScore& best = state_.best;
    const Metrics initial = state_.initial_scores.value_or(Metrics{});
    const std::optional<double> value = score_in(initial, best.metric);
    if (value && state_.valid && !(saves && state_.initial_weights_kept) && !beats(best.value, value, best.better) &&
        !ranking().beats(state_.best_scores, initial)) {
      logger_.warn(concat("no validation has beaten the pretrained weights, whose ", best.metric, " was ", *value,
                          copy_.enabled() ? ", so the module has those again:" : ": go on using those, and",
                          " try a lower learning rate"));
    }
  }

 private:
  Ranking ranking() const { return {{state_.best.metric, state_.best.better}}; }

  /// Without a ranking of the caller's, the loss stands in for a metric that is not reported.
  void require_ranked(const Metrics& scores) const {
    if (options_.ranking || (copy_.enabled() && !scores.contains("loss"))) {
      metric_for("the ranking", scores, state_.best.metric);
    }
  }

  /// Whether the scores are a new best.
  bool note_best(const Metrics& scores) {
    BestScore& best = state_.best;
    const std::optional<double> value = score_in(scores, best.metric);
    const bool wins_a_tie = value && value == score_in(state_.best_scores, best.metric) && value == best.value &&
                            ranking().beats(scores, state_.best_scores);
    if (!beats(value, best.value, best.better) && !wins_a_tie) {
      return false;
    }
    best.value = value;
    state_.best_scores = scores;
    return true;
  }

  void keep_if_best(const ModuleWeights& weights) {
    if (copy_.prefers(weights, ranking())) {
      copy_.keep(weights);
    }
  }

  /// Whether the guard lets the weights pass. Its first refusal is a warning.
  bool admits(const Metrics& scores, const std::string& what) {
    const RegressionGuard& guard = options_.guard;
    if (passes(guard, scores, state_.initial_scores)) {
      return true;
    }
    logger_.notify({.kind = state_.guard_rejections++ == 0 ? NoticeKind::warning : NoticeKind::info,
                    .message = concat("the guard has turned down ", what, ": ", guard.metric, " is ",
                                      std::setprecision(4), metric_for("the guard", scores, guard.metric), ", and was ",
                                      state_.initial_scores.value().at(guard.metric), " at the start; the margin is ",
                                      guard.margin)});
    return false;
  }

  const FitOptions& options_;
  TrainerState& state_;
  BestWeights& copy_;
  const Soundness& soundness_;
  RankZeroLogger& logger_;
};

}  // namespace etude::detail
