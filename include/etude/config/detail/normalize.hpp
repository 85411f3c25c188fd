// A config's normal form. Nothing edits a config after `normalize`: the readers in keys/ take it as const.
#pragma once

#include <optional>

#include "etude/config/deepspeed.hpp"

namespace etude::detail {

struct NormalConfig {
  /// References are replaced, ESPnet's keys are in `train_conf`, and the DeepSpeed file's settings are merged in.
  Config config{};
  /// The values to save: as they are before that merge, and without secrets.
  nlohmann::json resolved{};
  /// What is left of the DeepSpeed file after the merge: the policy's options and the notices.
  std::optional<DeepSpeedFile> deepspeed{};
};

/// A pure function. `deepspeed` is set if the config has `use_deepspeed`, and `ranks` is for `train_batch_size`.
NormalConfig normalize(Config config, std::optional<DeepSpeedFile> deepspeed, int ranks);

/// Reads the arguments of `normalize` that are outside the config, and calls `normalize`. `ranks` is as in
/// ProgramFacts.
NormalConfig load_normal_form(Config config, int ranks);

}  // namespace etude::detail
