// Reads Hugging Face's Parquet files. Not part of etude.hpp, since it needs Arrow's libparquet and libarrow.
#pragma once

#include <cstddef>
#include <memory>

#include "etude/data/corpus_options.hpp"

namespace etude {

/// The reader for `CorpusOptions::parquet`. The audio is the column `audio`, or else the only column of bytes; a row
/// without bytes names a file. The other columns of texts, numbers and class labels are the transcript and the extras.
///
/// Row groups are shuffled as shards are. Recordings that are not compressed, as `datasets` writes them today, are read
/// straight from their places. Compressed recordings are unpacked in the runs of 64 neighbours that an epoch takes
/// together, and the reader keeps the newest `cache_mb` MiB of those. The results do not depend on that size.
inline std::shared_ptr<const detail::ParquetReader> parquet_reader(std::size_t cache_mb = 1024);

}  // namespace etude

#include "etude/data/detail/forms/parquet_reader.hpp"
