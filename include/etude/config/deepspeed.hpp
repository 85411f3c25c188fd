// Reads a DeepSpeed JSON file. Each key is honoured, reported as having no effect here, or refused.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "etude/config/section.hpp"
#include "etude/core/run.hpp"
#include "etude/parallel/deepspeed_policy.hpp"

namespace etude {

/// A DeepSpeed JSON file, as `read_deepspeed` gives it.
struct DeepSpeedFile {
  /// A value that the file gives to a part of the trainer other than the parallel policy.
  struct Setting {
    /// The setting's key in the file.
    std::string key{};
    /// The key of the same setting in a FunASR config.
    std::string config_key{};
    /// The value in the file.
    nlohmann::json value{};
  };

  /// The file, for messages.
  std::string path{};
  /// The policy's options, from the file's `zero_optimization`.
  DeepSpeedOptions options{.stage = 0};
  /// The file's accumulation, clipping and precision, which `fit` checks.
  std::vector<Setting> settings{};
  /// The file's `optimizer` and `scheduler`, until `merge_deepspeed` has taken them.
  nlohmann::json sections = nlohmann::json::object();
  /// Whether the precision is "auto".
  bool auto_precision = false;
  /// Notices for the user when the run starts, such as the keys that have no effect here.
  std::vector<Notice> notices{};
  /// DeepSpeed's defaults for the keys that the file leaves out. They apply where the config leaves the key out too.
  std::vector<Setting> defaults{};
  /// The batches of an update on all ranks, where `train_batch_size` decides their number; otherwise 0.
  std::int64_t batches_per_update = 0;

  /// Throws InputError if the run's options are at odds with the file, and reports the keys that have no effect.
  void check(Run& run) const;
};

/// For DeepSpeedLikePolicy. `merge_deepspeed` puts what the file says about the other parts into a config. Throws
/// InputError for a file that cannot be read, or a key that is not supported.
DeepSpeedFile read_deepspeed(const std::filesystem::path& path);

/// Writes what a DeepSpeed file says about accumulation, clipping, precision, the optimizer and the scheduler into a
/// config with FunASR's keys, from which those parts are then built. A setting that the file and the config state
/// differently is refused. The file's optimizer and scheduler take the place of the config's, as in FunASR, with a
/// warning. `ranks` is for `train_batch_size`; 0 stands for the number that the launcher has set. A refusal is an
/// InputError.
void merge_deepspeed(Config& config, DeepSpeedFile& file, int ranks = 0);

namespace detail {

/// `ranks`; or for 0, and only if the file needs the number, the number of ranks that the launcher has set.
int count_ranks(const DeepSpeedFile& file, int ranks);

/// `merge_deepspeed` for a known number of ranks. Only the arguments are read or changed.
void move_settings(DeepSpeedFile& file, Config& config, int ranks);

}  // namespace detail
}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/deepspeed_impl.hpp"
#include "etude/config/detail/deepspeed_merge_impl.hpp"
#endif
