// The options for reading manifests and corpora, and for drawing epochs from corpora.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/task_progress.hpp"
#include "etude/data/manifest.hpp"
#include "etude/formats/audio_header.hpp"

namespace etude {

/// The options of read_manifest.
struct ManifestOptions {
  /// Off, an utterance may lack a transcript, as for decoding.
  bool require_target = true;
  /// Gives a recording's length where the manifest does not. With none, `source_len` is then 0.
  std::function<double(const std::filesystem::path&)> seconds_of = audio_seconds;
  /// Up to this many recordings whose length cannot be read are rejected, instead of being an error.
  std::int64_t max_unreadable = 0;
  /// Off, a source may be a URL, a command or a place in an archive, for the caller to deal with.
  bool require_files = true;
  /// Of a list of manifests, read only part number `slice`, from 0, of `num_slices`.
  std::int64_t slice = 0;
  /// How many parts the list is split into.
  std::int64_t num_slices = 1;
  /// Is told how far the reading has come.
  ProgressCallback on_progress{};
  /// Lower it only to go on with a run that an earlier version's rules began.
  std::uint8_t reader_version = kReaderVersion;
  /// A table's transcript is the first of these columns that the table has, in place of the usual names. This holds for
  /// Common Voice's and Hugging Face's tables; the toolkits' manifests and shards have fields of their own.
  std::vector<std::string> text_columns{};
};

/// A plain file inside a tar file.
struct TarMember {
  /// As the tar file has it. It is never used as a path.
  std::string name{};
  /// Where its content starts in the tar file.
  std::uint64_t offset = 0;
  /// The length of its content.
  std::uint64_t bytes = 0;
  /// Whether it is a link or a sparse file, whose content is not at `offset`.
  bool is_link = false;
};

/// What `list_tar` has found.
struct TarListing {
  /// The whole members, in the file's order.
  std::vector<TarMember> members{};
  /// Why the file could not be read to its end; empty if it could.
  std::string fault{};
  /// The links and the sparse files, in the file's order.
  std::vector<TarMember> links{};
};

/// Where a file holds a matrix of fp32 values, row by row.
struct RawMatrix {
  /// The place of the first value in the file.
  std::uint64_t offset = 0;
  /// The number of frames.
  std::uint64_t rows = 0;
  /// The number of values in each.
  std::uint64_t columns = 0;
};

/// Finds a matrix in one HDF5 file by its name.
using Hdf5Lookup = std::function<RawMatrix(const std::string&)>;

/// How a Corpus is indexed. Its functions are called only while an index is made, on several threads at once.
struct CorpusOptions {
  /// Where to keep the index. By default it is in `.etude-index` beside the corpus, or in the user's cache if that
  /// cannot be written.
  std::filesystem::path index_dir{};
  /// Take the features where a cut or a shard's sample has both features and audio.
  bool use_features = false;
  /// Off, an utterance may lack a transcript, as for decoding.
  bool require_target = true;
  /// The threads that make the index; with 0 the caller's thread does. The index is the same either way.
  std::int64_t num_workers = 8;
  /// For shards, set it to `etude::list_tar` from etude/data/shards.hpp.
  std::function<TarListing(const std::filesystem::path&)> list_tar{};
  /// For Lhotse's `numpy_hdf5` features, set it to `etude::open_hdf5` from etude/data/hdf5.hpp.
  std::function<Hdf5Lookup(const std::filesystem::path&)> open_hdf5{};
  /// Gives the length of an utterance that is neither WAV nor FLAC, where its manifest does not. `etude::seconds_of`
  /// from etude/speech/audio.hpp is one such function.
  std::function<double(const Utterance&)> seconds_of{};
  /// Is told how far the indexing, or a pass over the transcripts, has come.
  ProgressCallback on_progress{};
  /// As in ManifestOptions. Each version has an index of its own.
  std::uint8_t reader_version = kReaderVersion;
  /// For Parquet files, set it to `etude::parquet_reader()` from etude/data/parquet.hpp. It is used while reading too.
  std::shared_ptr<const detail::ParquetReader> parquet{};
  /// As in ManifestOptions, and for Parquet files too.
  std::vector<std::string> text_columns{};
};

/// A corpus of a mixture, by its path or in memory.
struct CorpusSpec {
  /// Anything that Corpus opens.
  std::filesystem::path path{};
  /// As in WeightedCorpus.
  std::string name{};
  /// As in WeightedCorpus.
  std::optional<double> weight{};
  /// Utterances that are in memory, as from `make_manifest`. `path` is then only their name in messages.
  std::shared_ptr<const Manifest> manifest{};
};

/// How a CorpusSampler mixes and shuffles, and where an epoch ends. By default it has as many hours as all the corpora.
struct EpochOptions {
  /// Each corpus's share of the hours is in proportion to its weight, or else its size, to the power of 1 /
  /// temperature. Above 1, the shares become more equal.
  double temperature = 1;
  /// End each epoch after so many hours of speech. The next goes on from there.
  double epoch_hours = 0;
  /// End each epoch after so many updates instead.
  std::int64_t epoch_updates = 0;
  /// So many shards are shuffled together, before reading moves on to others.
  std::int64_t open_shards = 32;
  /// About so many utterances are batched at a time. It is raised to `sort_size`, up to 65,536.
  std::int64_t shuffle_buffer = 4096;
};

}  // namespace etude
