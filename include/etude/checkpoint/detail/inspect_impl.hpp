// The definitions for etude/checkpoint/inspect.hpp.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "etude/checkpoint/detail/history.hpp"
#include "etude/checkpoint/detail/store.hpp"
#include "etude/checkpoint/inspect.hpp"
#include "etude/core/version.hpp"

namespace etude {

ETUDE_INLINE bool has_checkpoint(const std::filesystem::path& dir) { return !detail::Store(dir).names().empty(); }

namespace detail {

inline std::vector<CheckpointInfo> describe_checkpoints(const std::filesystem::path& dir, bool verify) {
  const Store store(dir);
  std::vector<CheckpointInfo> all;
  Retention ranking;
  std::vector<Criterion> criteria;
  for (const std::string& name : store.names()) {
    CheckpointInfo info{.path = store.path_of(name)};
    try {
      const CheckpointReader reader(info.path);
      const nlohmann::json& progress = reader.values().at("ledger").at("progress");
      const RunHistory history = RunHistory::of(reader);
      info.epochs = progress.at("epochs");
      info.updates = progress.at("updates");
      info.bytes = reader.bytes();
      info.scores = history.ranking.entries.back().scores;
      criteria = history.criteria;
      if (verify) {
        reader.verify();
      }
      std::erase_if(ranking.entries, [&](const auto& entry) { return history.spared.contains(entry.name); });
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

}  // namespace detail

ETUDE_INLINE std::vector<CheckpointInfo> inspect_checkpoints(const std::filesystem::path& dir) {
  return detail::describe_checkpoints(dir, /*verify=*/true);
}

ETUDE_INLINE std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& dir) {
  return detail::describe_checkpoints(dir, /*verify=*/false);
}

}  // namespace etude
