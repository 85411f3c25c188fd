// Lists tar shards, for their index. Not part of etude.hpp, since it needs libarchive.
#pragma once

#include <filesystem>

#include "etude/data/corpus_options.hpp"

namespace etude {

/// The plain files in a tar file that is not compressed, for `CorpusOptions::list_tar`. It reads only their headers. A
/// file that is damaged or cut short gives the members before that place, and a `fault`. Throws InputError if the file
/// cannot be opened, and Error if the storage fails.
inline TarListing list_tar(const std::filesystem::path& path);

}  // namespace etude

#include "etude/data/detail/forms/tar_reader.hpp"
