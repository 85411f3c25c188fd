// What a DeepSpeed JSON file says.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "etude/core/run.hpp"
#include "etude/parallel/deepspeed_policy.hpp"

namespace etude {

/// A DeepSpeed JSON file, as `read_deepspeed` gives it.
struct DeepSpeedFile {
  /// Something that the file says about the rest of the trainer.
  struct Setting {
    /// Its key in the file.
    std::string key{};
    /// The key of the same thing in a FunASR config.
    std::string config_key{};
    /// What the file gives it.
    nlohmann::json value{};
  };

  /// The file, for messages.
  std::string path{};
  /// What its `zero_optimization` comes to.
  DeepSpeedOptions options{.stage = 0};
  /// What it says of accumulation, clipping and precision, which `fit` checks.
  std::vector<Setting> settings{};
  /// The file's `optimizer` and `scheduler`, until `merge_deepspeed` has taken them.
  nlohmann::json sections = nlohmann::json::object();
  /// Whether the precision is "auto".
  bool auto_precision = false;
  /// What to tell the user when the run starts, such as the keys that have no effect here.
  std::vector<Notice> notices{};
  /// DeepSpeed's own values for what the file leaves out. They apply where the config is silent too.
  std::vector<Setting> defaults{};
  /// The batches of an update on all ranks, where `train_batch_size` decides that; otherwise 0.
  std::int64_t batches_per_update = 0;

  /// Refuses a run whose options are at odds with the file, and tells it what has no effect. That refusal is an
  /// InputError.
  void check(Run& run) const;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/deepspeed_file_impl.hpp"
#endif
