// Which checkpoints are the best, and which to keep.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/checkpoint/options.hpp"
#include "etude/core/detail/ranking.hpp"

namespace etude::detail {

/// The checkpoints that are kept, oldest first. Each checkpoint stores the ranking in which that checkpoint is the
/// latest.
struct Retention {
  struct Entry {
    std::string name{};
    /// Empty unless its weights were validated just before the save.
    Metrics scores{};
    /// False for weights that must not be handed on.
    bool sound = true;
    /// True for weights that the guard has turned down, or has not seen.
    bool rejected = false;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE_WITH_DEFAULT(Entry, name, scores, sound, rejected)

    bool may_be_chosen() const { return sound && !rejected; }
  };

  /// Up to `count` names, the best first. Of two equals the newer wins.
  std::vector<std::string> best(const Criterion& criterion, std::int64_t count) const {
    std::vector<std::pair<std::string, const Metrics*>> scored;
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {  // NOLINT(modernize-loop-convert)
      if (entry->may_be_chosen() && score_in(entry->scores, criterion.metric)) {
        scored.emplace_back(entry->name, &entry->scores);
      }
    }
    const Ranking order{criterion, ties_by_loss};
    std::ranges::stable_sort(scored, [&](const auto& a, const auto& b) { return order.beats(*a.second, *b.second); });
    std::vector<std::string> names = names_of(scored);
    names.resize(std::min(count, std::ssize(names)));
    return names;
  }

  /// The criterion that chooses the weights to hand on: the first, or the loss if no checkpoint has the first's score.
  Criterion leading(const std::vector<Criterion>& criteria) const {
    return best(criteria.front(), 1).empty() ? Criterion{} : criteria.front();
  }

  std::set<std::string> best_by_any(const CheckpointOptions& options) const {
    std::vector<Criterion> criteria = options.criteria;
    criteria.front() = leading(criteria);
    std::set<std::string> names;
    for (const Criterion& criterion : criteria) {
      const std::vector<std::string> top = best(criterion, options.keep_best);
      names.insert(top.begin(), top.end());
    }
    return names;
  }

  /// Whether a checkpoint with these scores would be among the best.
  bool would_rank(const Metrics& scores, const CheckpointOptions& options) const {
    Retention trial = *this;
    trial.entries.push_back({.scores = scores});
    return trial.best_by_any(options).contains("");
  }

  /// Drops the checkpoints that are neither among the best nor among the latest, and gives their names.
  std::vector<std::string> trim(const CheckpointOptions& options) {
    std::set<std::string> kept = best_by_any(options);
    for (std::int64_t back = 1; back <= std::min(options.keep_latest, std::ssize(entries)); ++back) {
      kept.insert(entries[entries.size() - back].name);
    }
    std::vector<std::string> dropped;
    for (const Entry& entry : entries) {
      if (!kept.contains(entry.name)) {
        dropped.push_back(entry.name);
      }
    }
    std::erase_if(entries, [&](const Entry& entry) { return !kept.contains(entry.name); });
    return dropped;
  }

  /// Throws unless the checkpoint is kept.
  const Metrics& scores_of(const std::string& name) const {
    return entries.at(std::ranges::find(entries, name, &Entry::name) - entries.begin()).scores;
  }

  bool keeps(const std::string& name) const { return std::ranges::find(entries, name, &Entry::name) != entries.end(); }

  std::vector<Entry> entries{};
  /// As in Ranking.
  bool ties_by_loss = true;
};

inline nlohmann::json json_of(const std::vector<Criterion>& criteria) {
  nlohmann::json list = nlohmann::json::array();
  for (const Criterion& criterion : criteria) {
    list.push_back({{"metric", criterion.metric}, {"better", criterion.better == Better::lower ? "lower" : "higher"}});
  }
  return list;
}

inline std::vector<Criterion> criteria_in(const nlohmann::json& list) {
  std::vector<Criterion> criteria;
  for (const nlohmann::json& item : list) {
    criteria.push_back({item.at("metric"), item.at("better") == "lower" ? Better::lower : Better::higher});
  }
  return criteria;
}

}  // namespace etude::detail
