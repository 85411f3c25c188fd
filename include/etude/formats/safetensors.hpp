// Writes weights in the safetensors format.
#pragma once

#include <filesystem>

#include "etude/core/state.hpp"
#include "etude/formats/detail/safetensors_layout.hpp"
#include "etude/formats/files.hpp"

namespace etude {

/// Writes the tensors as a safetensors file. It is whole or absent. Throws Error if it cannot be written.
void save_safetensors(const std::filesystem::path& path, const NamedTensors& tensors);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/formats/detail/safetensors_impl.hpp"
#endif
