// Lists, verifies and reads a run's checkpoints.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "etude/checkpoint/options.hpp"
#include "etude/core/report.hpp"
#include "etude/core/state.hpp"
#include "etude/core/world.hpp"

namespace etude {

/// One checkpoint's size, progress and health.
struct CheckpointInfo {
  /// The checkpoint's folder.
  std::filesystem::path path{};
  /// Why the checkpoint cannot be resumed; empty if it is whole. A damaged checkpoint's other fields may be unset.
  std::string problem{};
  /// The epochs that were finished at the save.
  std::int64_t epochs = 0;
  /// The updates that were made before the save.
  std::int64_t updates = 0;
  /// The size of the checkpoint's files.
  std::uint64_t bytes = 0;
  /// The validation metrics of the weights, if they were validated.
  Metrics scores{};
  /// The metrics by which this is the best of the kept checkpoints.
  std::vector<std::string> best_by{};
};

/// Whether a run's folder has a checkpoint, which `fit` would resume.
bool has_checkpoint(const std::filesystem::path& dir);

/// The file of the weights that a run hands on, which `model.pt.recommended` is a link to. In a folder without that
/// link it is `model.pt.best`, or else `model.pt`. Empty if the folder has no weights, or none that are sound.
std::filesystem::path recommended_weights(const std::filesystem::path& dir);

/// The checkpoints in a run's folder, oldest first. Every byte of each is checked. It is safe beside a live run.
std::vector<CheckpointInfo> inspect_checkpoints(const std::filesystem::path& dir);

/// As `inspect_checkpoints`, but quick: the tensors are not read, so damage inside them is not found.
std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& dir);

/// The values that a run's callbacks and policies have stored in one checkpoint.
struct CheckpointState {
  /// The checkpoint's folder.
  std::filesystem::path path{};
  /// The `values` of each `save_state`, by the `state_name` of the callback or policy.
  std::map<std::string, nlohmann::json> states{};
  /// On rank 0, the notices of a fetch from the mirror that `find_resume_point` has made. `fit` does not repeat them.
  std::vector<Notice> notices{};
  /// The fingerprint that the training data had.
  Facts train_data{};
  /// The fingerprint that the validation data had, if that was one set without a name.
  Facts valid_data{};
  /// The criteria that the run has ranked its checkpoints by.
  std::vector<Criterion> criteria{};
};

/// Reads no tensors. Nothing if the folder is no checkpoint. Throws InputError if the checkpoint's state is damaged.
std::optional<CheckpointState> read_checkpoint_state(const std::filesystem::path& folder);

/// Collective; only rank 0 looks. The checkpoint that `fit` would go on from with these options, or nothing for a fresh
/// start. Where `fit` would refuse the folder or `resume_from`, all ranks throw the same error. `fit` may yet take
/// another checkpoint of the same run: an older one if the tensors are damaged, or a newer one from the mirror. The
/// mirror's run is fetched now if the folder has no checkpoint or `resume_from` is set; otherwise nothing is written.
/// With empty `criteria`, the run may have any.
template <class Lazy = void>  // so that a program that never calls it does not compile the mirror
std::optional<CheckpointState> find_resume_point(const CheckpointOptions& options, const World& world);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/checkpoint/detail/inspect_impl.hpp"
#endif
