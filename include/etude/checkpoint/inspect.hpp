// Lists and verifies a run's checkpoints.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "etude/core/report.hpp"

namespace etude {

/// What is known of one checkpoint.
struct CheckpointInfo {
  /// The checkpoint's folder.
  std::filesystem::path path{};
  /// Why it cannot be resumed; empty if it is whole. The rest may be unset if it is not.
  std::string problem{};
  /// The whole epochs behind it.
  std::int64_t epochs = 0;
  /// The updates behind it.
  std::int64_t updates = 0;
  /// The size of its files.
  std::uint64_t bytes = 0;
  /// The validation metrics of its weights, if they were validated.
  Metrics scores{};
  /// The metrics by which it is the best of those kept.
  std::vector<std::string> best_by{};
};

/// Whether a run's folder has a checkpoint, which `fit` would resume.
bool has_checkpoint(const std::filesystem::path& dir);

/// The checkpoints in a run's folder, oldest first. Every byte of each is checked. It is safe beside a live run.
std::vector<CheckpointInfo> inspect_checkpoints(const std::filesystem::path& dir);

/// The same without reading the tensors, so it is quick, and does not find damage inside them.
std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& dir);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/checkpoint/detail/inspect_impl.hpp"
#endif
