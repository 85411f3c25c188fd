// Writes weights for Python's `torch.load`.
#pragma once

#include <filesystem>

#include "etude/core/state.hpp"
#include "etude/formats/detail/pt_archive_writer.hpp"
#include "etude/formats/files.hpp"

namespace etude {

/// Writes `{"state_dict": tensors}` as a file that `torch.load(weights_only=True)` opens. It is whole or absent. Throws
/// Error if it cannot be written.
void save_pt(const std::filesystem::path& path, const NamedTensors& tensors);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/formats/detail/pt_writer_impl.hpp"
#endif
