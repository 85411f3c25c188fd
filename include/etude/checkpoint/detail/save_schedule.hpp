// Decides when a run saves.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "etude/checkpoint/detail/notice_queue.hpp"
#include "etude/checkpoint/detail/retention.hpp"
#include "etude/core/detail/stopwatch.hpp"
#include "etude/policy/checkpointer.hpp"

namespace etude::detail {

/// All ranks decide alike, except by the clock.
class SaveSchedule {
 public:
  SaveSchedule(const Run& run, const CheckpointOptions& options, std::function<bool(const Metrics&)> passes_guard,
               const NoticeRelay& notices)
      : run_(run), options_(options), passes_guard_(std::move(passes_guard)), notices_(notices) {}

  /// Call once the run has been resumed. `is_saved` says whether the run's own folder has the present state.
  void begin(bool is_saved) {
    seen_validations_ = run_.validations();
    if (is_saved) {
      saved_position_ = position();
    }
  }

  /// The metrics of a validation that has just been made; otherwise empty.
  Metrics fresh_scores() {
    if (std::exchange(seen_validations_, run_.validations()) == run_.validations()) {
      return {};
    }
    const Metrics& metrics = run_.validation()->metrics;
    for (const Criterion& criterion : options_.criteria) {
      if (!metrics.contains(criterion.metric) && unreported_.insert(criterion.metric).second) {
        const bool leads = criterion.metric == options_.criteria.front().metric && metrics.contains("loss");
        notices_.warn(concat("checkpoints are ranked by '", criterion.metric,
                             "', which validation does not report, so ",
                             leads ? "the loss ranks them instead: " : "none is kept by that metric: ",
                             suggest(criterion.metric, names_of(metrics))));
      }
    }
    return metrics;
  }

  /// Never, if nothing has changed since the last save. `scores` are the fresh scores.
  bool is_due(SavePoint point, bool requested, const Metrics& scores, const Retention& ranking) const {
    const bool at_interval = point == SavePoint::update && run_.every(options_.save_interval);
    const bool due = requested || at_interval || point == SavePoint::epoch || point == SavePoint::end ||
                     (!scores.empty() && passes_guard_(scores) && ranking.would_rank(scores, options_));
    return due && position() != saved_position_;
  }

  bool is_due_by_clock() const {
    return options_.save_minutes > 0 && since_save_.seconds() >= 60 * options_.save_minutes;
  }

  void note_save() {
    saved_position_ = position();
    since_save_.lap();
  }

 private:
  using Position = std::array<std::int64_t, 5>;

  Position position() const {
    const std::int64_t updates = run_.updates();
    const Progress& now = run_.progress();
    return {updates, now.skipped_updates, now.epochs, now.batches, run_.validations()};
  }

  const Run& run_;
  const CheckpointOptions& options_;
  std::function<bool(const Metrics&)> passes_guard_;
  const NoticeRelay& notices_;
  std::optional<Position> saved_position_;
  std::int64_t seen_validations_ = 0;
  std::set<std::string> unreported_;
  Stopwatch since_save_;
};

}  // namespace etude::detail
