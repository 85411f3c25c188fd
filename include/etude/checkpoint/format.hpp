// The version of the checkpoint format, which docs/checkpoint-format.md describes.
#pragma once

#include <functional>
#include <string_view>

#include "etude/core/run.hpp"
#include "etude/formats/safetensors.hpp"

namespace etude {

/// The version of the checkpoints that this etude writes. It reads every earlier one.
inline constexpr int kCheckpointFormat = 1;

namespace detail {

/// Called at each stage of a save, so that tests can make that stage fail.
using StageProbe = std::function<void(std::string_view)>;

}  // namespace detail
}  // namespace etude
