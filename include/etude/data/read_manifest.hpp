// Reads a manifest of any form.
#pragma once

#include <filesystem>

#include "etude/data/corpus_options.hpp"

namespace etude {

/// Reads FunASR's JSON Lines, a Kaldi folder or its wav.scp, WeNet's data.list, NeMo's manifest, Lhotse's cuts, or a
/// list of any of them; gzipped or not. What is malformed or ambiguous is an InputError that names the line.
Manifest read_manifest(const std::filesystem::path& path, const ManifestOptions& options = {});

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/read_manifest_impl.hpp"
#endif
