// Resumes all ranks from the checkpoint that rank 0 has chosen, and reviews the ranking that comes with it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/checkpoint/detail/held_folder.hpp"
#include "etude/checkpoint/detail/recommendation.hpp"
#include "etude/checkpoint/detail/recovery.hpp"
#include "etude/checkpoint/detail/shared_folder.hpp"

namespace etude::detail {

/// A run's past, and how this call to `fit` names its checkpoints. All ranks have the same.
struct Resumption {
  /// The ranking is empty unless the run goes on from a checkpoint in its own folder.
  RunHistory history{};
  std::string writer_id{};
  std::int64_t last_serial = 0;
};

/// Collective. Opens the folder, restores the chosen checkpoint if there is one, and puts the folder in order.
template <class Lazy>
Resumption resume_run(HeldFolder<Lazy>& folder, const CheckpointOptions& options, const Communicator& communicator,
                      const decltype(StateAccess::restore)& restore, NoticeQueue& notices) {
  const Store store(options.dir);
  NewestCheckpoint newest = folder.open();
  std::optional<Recovery> recovery;
  nlohmann::json found;
  if (communicator.rank() == 0) {
    recovery.emplace(options, std::move(newest));
    found = {{"history", recovery->history().to_json()},
             {"writer", folder.writer_id()},
             {"serial", folder.last_serial()},
             {"branches", recovery->chosen() && recovery->chosen()->is_branch_point()},
             {"place", recovery->chosen() ? std::filesystem::absolute(recovery->chosen()->place()).string() : ""}};
  }
  require_shared_folder(store.root(), communicator);
  found = communicator.broadcast_object(found, Topic::checkpoint);
  Resumption resumption{.history = RunHistory::from_json(found.at("history")),
                        .writer_id = found.at("writer"),
                        .last_serial = found.at("serial")};
  resumption.history.criteria = options.criteria;
  if (const std::string place = found.at("place"); !place.empty()) {
    const std::vector<Retention::Entry>& kept = resumption.history.ranking.entries;
    const std::filesystem::path path = kept.empty() ? std::filesystem::path(place) : store.path_of(kept.back().name);
    CheckpointReader saved = recovery ? *recovery->chosen() : CheckpointReader(path, /*trusted=*/true);
    saved.set_branch_point(found.at("branches"));
    restore(saved, options.allow_changed_data);
  }
  if (recovery) {
    recovery->tidy(notices);
  }
  return resumption;
}

/// Applies the present guard to a resumed ranking, and drops the scores unless they are `comparable` with those to
/// come. Gives the checkpoints that have lost their scores.
inline std::vector<std::string> review_scores(RunHistory& history, bool comparable,
                                              const std::function<bool(const Metrics&)>& passes_guard) {
  std::vector<std::string> outdated;
  for (Retention::Entry& entry : history.ranking.entries) {
    if (!comparable && !std::exchange(entry.scores, {}).empty()) {
      outdated.push_back(entry.name);
    }
    entry.rejected = entry.rejected || !passes_guard(entry.scores);
  }
  history.spared.insert(outdated.begin(), outdated.end());
  return outdated;
}

/// Sets aside the exports that were chosen by the scores that the `outdated` checkpoints have lost.
inline void set_outdated_exports_aside(const std::filesystem::path& dir, const std::vector<std::string>& outdated,
                                       const Recommendation& recommendation, NoticeQueue& notices) {
  const std::vector<std::string> exports = files_in(dir, is_ranked_export);
  notices.warn(
      concat("the validation data has changed, so checkpoints are ranked afresh. These are set aside ",
             "in place of being pruned: ", list_of(outdated),
             exports.empty() ? "" : "; the old best weights are now " + list_of(set_aside_exports(dir, exports))));
  if (std::error_code code; std::filesystem::exists(dir / kLatestWeights, code)) {
    recommendation.publish(dir);
  }
}

inline void warn_if_fewer_are_kept(const RunHistory& history, const CheckpointOptions& options, NoticeQueue& notices) {
  std::vector<std::string> dropped = Retention(history.ranking).trim(options);
  std::erase_if(dropped, [&](const std::string& name) { return history.spared.contains(name); });
  if (!dropped.empty()) {
    notices.warn(concat("the run now keeps fewer checkpoints than before, so its next save prunes ", list_of(dropped),
                        ": to keep them, stop it and raise keep_best (keep_nbest_models) or keep_latest"));
  }
}

}  // namespace etude::detail
