// The settings of CheckpointPolicy.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "etude/core/fit_options.hpp"

namespace etude {

/// A copy of the run in object storage, made with rclone.
struct MirrorOptions {
  /// A folder of this run's own, as rclone names it: "s3:bucket/runs/a". Empty turns the mirror off.
  std::string remote{};
  /// The program.
  std::string rclone = "rclone";
  /// The longest pause between attempts while the storage cannot be reached.
  double retry_seconds = 60;
  /// How long the end of `fit` waits for the last upload.
  double wait_seconds = 600;
};

/// When to save, what to keep, and what to export. A run also saves at each epoch's end, after a validation that
/// ranks among those to keep, and when `fit` returns.
struct CheckpointOptions {
  /// The run's folder. Checkpoints go into `checkpoints/` in it, and the weights-only files beside `checkpoints/`.
  std::filesystem::path dir = "exp";
  /// Save after every so many updates; 0 never does.
  std::int64_t save_interval = 0;
  /// Save when the last save is this old; 0 never does.
  double save_minutes = 30;
  /// Keep this many of the best checkpoints by each criterion, besides the latest.
  std::int64_t keep_best = 5;
  /// The first criterion chooses `model.pt.best`, what is averaged, and `model.pt.recommended`.
  std::vector<Criterion> criteria = {Criterion{}};
  /// Export the mean of this many of the best as `model.pt.avg<n>` when the run ends; 0 does not.
  std::int64_t average_best = 0;
  /// Export the mean after every so many epochs too; 0 does not.
  std::int64_t average_interval = 0;
  /// Keep this many of the latest checkpoints. With 1, damage to that checkpoint may end the run.
  std::int64_t keep_latest = 2;
  /// Modules or tensors to leave out of the weights-only files, named as in a ParamGroup.
  std::vector<std::string> export_excludes{};
  /// Go on from the folder's newest whole checkpoint. False starts afresh, and sets the folder's checkpoints aside.
  bool resume = true;
  /// Go on from this checkpoint instead. A restart with the same path goes on from the checkpoints saved since.
  std::filesystem::path resume_from{};
  /// Resume although the data or its batching has changed, starting the interrupted epoch again.
  bool allow_changed_data = false;
  /// During `fit`, let SIGTERM, SIGINT and SIGUSR1 save at the next update and end the run as `preempted`.
  bool handle_signals = false;
  /// Try a failed write this many times more: after `retry_seconds`, then after twice as long, and so on.
  std::int64_t write_retries = 3;
  /// The wait before the first retry.
  double retry_seconds = 1;
  /// A copy of the run in object storage; off by default.
  MirrorOptions mirror{};
};

}  // namespace etude
