// Writes a DeepSpeed file's settings into a config with FunASR's keys.
#pragma once

#include <string>
#include <utility>

#include "etude/config/deepspeed.hpp"
#include "etude/config/resolve.hpp"

namespace etude {

/// Writes what a DeepSpeed file says about accumulation, clipping, precision, the optimizer and the scheduler into a
/// config with FunASR's keys, from which those parts are then built. A setting that the two state differently is
/// refused. The file's optimizer and scheduler take the place of the config's, as in FunASR, with a warning.
/// `ranks` is for `train_batch_size`; with 0, it is the number that the launcher has set. A refusal is an InputError.
void merge_deepspeed(Config& config, DeepSpeedFile& file, int ranks = 0);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/deepspeed_merge_impl.hpp"
#endif
