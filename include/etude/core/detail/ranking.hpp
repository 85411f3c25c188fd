// The one rule by which weights are chosen: among checkpoints, among exported files, and in memory.
#pragma once

#include <optional>
#include <string>

#include "etude/core/detail/scores.hpp"
#include "etude/core/fit_options.hpp"

namespace etude::detail {

/// Orders validations by a metric, and those that tie on the metric, or that lack it, by their loss.
struct Ranking {
  Criterion criterion{};
  /// False in a stored run that began with a release which left a tie a tie.
  bool ties_by_loss = true;

  bool beats(const Metrics& scores, const Metrics& other) const {
    const std::optional<double> own = score_in(scores, criterion.metric);
    const std::optional<double> theirs = score_in(other, criterion.metric);
    if (own != theirs || !ties_by_loss) {
      return detail::beats(own, theirs, criterion.better);
    }
    return detail::beats(loss_in(scores), loss_in(other), Better::lower);
  }

  /// Whether a validation has anything to be ranked by.
  bool counts(const Metrics& scores) const { return beats(scores, {}); }

 private:
  /// The loss of the metric's own set.
  std::optional<double> loss_in(const Metrics& scores) const {
    const std::string own = criterion.metric.substr(0, criterion.metric.find('/') + 1) + "loss";
    return score_in(scores, scores.contains(criterion.metric) && scores.contains(own) ? own : "loss");
  }
};

inline bool is_on(const RegressionGuard& guard) { return !guard.metric.empty(); }

/// Whether weights with these scores may be chosen. Under a guard, weights without a score may not.
inline bool passes(const RegressionGuard& guard, const Metrics& scores, const std::optional<Metrics>& baseline) {
  if (!is_on(guard)) {
    return true;
  }
  const std::optional<double> now = score_in(scores, guard.metric);
  const std::optional<double> before = baseline ? score_in(*baseline, guard.metric) : std::nullopt;
  return now && before &&
         (guard.better == Better::lower ? *now <= *before + guard.margin : *now >= *before - guard.margin);
}

}  // namespace etude::detail
