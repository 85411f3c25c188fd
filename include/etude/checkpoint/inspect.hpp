// Lists and verifies a run's checkpoints.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "etude/checkpoint/ranking.hpp"
#include "etude/checkpoint/reader.hpp"
#include "etude/checkpoint/store.hpp"

namespace etude {

/// What is known of one checkpoint.
struct CheckpointInfo {
  std::filesystem::path path{};
  /// Why it cannot be resumed; empty if it is whole. The rest may be unset if it is not.
  std::string problem{};
  /// Whole epochs, and updates.
  std::int64_t epochs = 0;
  std::int64_t updates = 0;
  std::uint64_t bytes = 0;
  /// The validation metrics of its weights, if they were validated.
  Metrics scores{};
  /// The metrics by which it is the best of those kept.
  std::vector<std::string> best_by{};
};

/// Whether a run's folder has a checkpoint, which `fit` would resume.
inline bool has_checkpoint(const std::filesystem::path& dir) { return !detail::Store(dir).names().empty(); }

/// The checkpoints in a run's folder, oldest first. Every byte of each is checked. It is safe beside a live run.
inline std::vector<CheckpointInfo> inspect_checkpoints(const std::filesystem::path& dir) {
  const detail::Store store(dir);
  std::vector<CheckpointInfo> all;
  detail::Ranking ranking;
  std::vector<Criterion> criteria;
  for (const std::string& name : store.names()) {
    CheckpointInfo info{.path = store.path_of(name)};
    try {
      const detail::CheckpointReader reader(info.path);
      const nlohmann::json& progress = reader.values().at("ledger").at("progress");
      const nlohmann::json& book = reader.values().at("checkpoints");
      info.epochs = progress.at("epochs");
      info.updates = progress.at("updates");
      info.bytes = reader.bytes();
      info.scores = book.at("kept").back().at("scores").get<Metrics>();
      criteria = detail::criteria_in(book.at("criteria"));
      reader.verify();
      ranking.entries.push_back({name, info.scores});
    } catch (const Error& error) {
      info.problem = error.what();
    }
    if (std::filesystem::exists(info.path)) {  // or it has just been pruned
      all.push_back(std::move(info));
    }
  }
  for (CheckpointInfo& info : all) {
    for (const Criterion& criterion : criteria) {
      if (ranking.best(criterion, 1) == std::vector{info.path.filename().string()}) {
        info.best_by.push_back(criterion.metric);
      }
    }
  }
  return all;
}

}  // namespace etude
