// A checkpoint's record of its run: the run's ancestry, and the checkpoints that the run keeps.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "etude/checkpoint/detail/reader.hpp"
#include "etude/checkpoint/detail/retention.hpp"

namespace etude::detail {

inline std::string random_id() {
  std::random_device random;
  return concat(&std::hex, random(), random());
}

/// A checkpoint's ancestry. Each call to `fit` is a writer with a random id, whose serials only rise, so the last
/// serial of each earlier writer tells all of a checkpoint's ancestors.
struct Lineage {
  /// Empty for a checkpoint that was saved without a lineage. All such checkpoints count as one writer's.
  std::string writer{};
  std::map<std::string, std::int64_t> serials{};
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Lineage, writer, serials)

  /// Whether `other` is this checkpoint or one of its ancestors.
  bool descends_from(const Lineage& other) const {
    return serials.contains(other.writer) && serials.at(other.writer) >= other.serials.at(other.writer);
  }
};

/// The pretrained weights that a run began with.
struct InitialWeights {
  /// Their file has this mark, whatever its name has become. Empty if the run has no such file.
  std::string mark{};
  /// Empty once the validation data has changed.
  Metrics scores{};
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(InitialWeights, mark, scores)
};

/// The entry "checkpoints" of state.json.
struct RunHistory {
  Lineage lineage{};
  Retention ranking{};
  std::vector<Criterion> criteria{};
  /// The `resume_from` that this line of checkpoints began with.
  std::string origin{};
  /// Checkpoints that left the ranking for another reason than their scores. They are set aside, and never pruned.
  std::set<std::string> spared{};
  InitialWeights initial{};

  nlohmann::json to_json() const {
    return {{"lineage", lineage}, {"kept", ranking.entries}, {"criteria", json_of(criteria)},       {"origin", origin},
            {"spared", spared},   {"initial", initial},      {"ties_by_loss", ranking.ties_by_loss}};
  }

  static RunHistory from_json(const nlohmann::json& entry) {
    RunHistory history{.ranking = {entry.at("kept"), entry.value("ties_by_loss", false)},
                       .criteria = criteria_in(entry.at("criteria")),
                       .origin = entry.at("origin"),
                       .spared = entry.value("spared", std::set<std::string>{}),
                       .initial = entry.value("initial", InitialWeights{})};
    if (entry.contains("lineage")) {
      history.lineage = entry.at("lineage");
    } else {
      history.lineage.serials[""] = std::stoll(history.ranking.entries.at(history.ranking.entries.size() - 1).name);
    }
    return history;
  }

  static RunHistory of(const SavedState& saved) { return from_json(saved.values().at("checkpoints")); }
};

/// Nothing if the checkpoint is gone, or its state is damaged.
inline std::optional<RunHistory> history_in(const std::filesystem::path& checkpoint) {
  try {
    return RunHistory::of(CheckpointReader(checkpoint));
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace etude::detail
