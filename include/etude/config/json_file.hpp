// Reads a JSON file of settings.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "etude/config/section.hpp"
#include "etude/formats/text_file.hpp"

namespace etude {

/// Refuses a key that is there twice, a file over 1 MiB, and one that is more than 64 levels deep. A refusal is an
/// InputError, as is any other fault of the file.
Config load_json(const std::filesystem::path& path);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/json_file_impl.hpp"
#endif
