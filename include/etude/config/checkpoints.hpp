// The options for checkpoints and fine-tuning from JSON: by their fields' names, and by FunASR's keys.
#pragma once

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <vector>

#include "etude/checkpoint/freeze.hpp"
#include "etude/checkpoint/options.hpp"
#include "etude/checkpoint/pretrained.hpp"
#include "etude/config/train_conf.hpp"
#include "etude/formats/text_file.hpp"

namespace etude {

/// Sets the fields of Criterion whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, Criterion& options);

/// Sets the fields of MirrorOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, MirrorOptions& options);

/// Sets the fields of CheckpointOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, CheckpointOptions& options);

/// Sets the fields of PretrainedOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, PretrainedOptions& options);

/// Sets the fields of FreezeOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, FreezeOptions& options);

/// CheckpointOptions from `train_conf`, for a run with or without validation data. `ranking` is the criterion where
/// it names none. Throws InputError for a bad value.
CheckpointOptions checkpoint_options_from(Section& train_conf, const std::filesystem::path& output_dir,
                                          const FitOptions& fit, bool validates,
                                          const Criterion& ranking = {"acc", Better::higher});

/// Each file that `init_param` names, with `scope_map`, `excludes` and `ignore_init_mismatch`. Throws InputError for a
/// bad value.
std::vector<PretrainedOptions> pretrained_options_from(Section& config);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/checkpoints_impl.hpp"
#endif
