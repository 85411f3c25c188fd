// Writes files so that a reader sees the old file or the new file, never a part.
#pragma once

#include <filesystem>
#include <string_view>

#include "etude/core/error.hpp"
#include "etude/formats/detail/file.hpp"

namespace etude {

/// Writes a file, in a folder that is made if need be. It is whole or absent. Throws Error if it cannot be written.
void save_text(const std::filesystem::path& path, std::string_view text);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/formats/detail/files_impl.hpp"
#endif
