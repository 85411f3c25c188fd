// Reads a DeepSpeed JSON file. Each key is honoured, reported as having no effect here, or refused.
#pragma once

#include <cmath>
#include <filesystem>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/config/deepspeed_file.hpp"
#include "etude/config/json_file.hpp"

namespace etude {

/// For DeepSpeedLikePolicy. `merge_deepspeed` puts what the file says about the other parts into a config. Throws
/// InputError for a file that cannot be read, or a key that is not supported.
DeepSpeedFile read_deepspeed(const std::filesystem::path& path);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/deepspeed_impl.hpp"
#endif
