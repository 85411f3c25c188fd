// Finds Lhotse's `numpy_hdf5` features, for their index. Not part of etude.hpp, since it needs the HDF5 library.
#pragma once

#include <filesystem>

#include "etude/data/corpus_options.hpp"

namespace etude {

/// Opens a file, for `CorpusOptions::open_hdf5`. Throws InputError if it cannot. So does the function that it gives,
/// for a matrix that is not there or is not stored in one piece as fp32.
inline Hdf5Lookup open_hdf5(const std::filesystem::path& path);

}  // namespace etude

#include "etude/data/detail/forms/hdf5_reader.hpp"
