// How utterances are grouped into batches, and how those are loaded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "etude/core/report.hpp"

namespace etude {

/// What `batch_size` counts.
enum class BatchType : std::uint8_t {
  example,  ///< utterances
  length,   ///< padded frames: the longest utterance's length times the number of utterances
  token,    ///< the same, with 1.2 times each transcript's length added to its utterance's, as in ESPnet
};

/// The options of BatchSampler.
struct SamplerOptions {
  /// What `batch_size` counts.
  BatchType batch_type = BatchType::example;
  /// The most utterances, or padded frames, in a batch.
  std::int64_t batch_size = 16;
  /// Each epoch's shuffled utterances are sorted by length in buckets of this many. Larger buckets pad less and mix
  /// less. 0 does not sort.
  std::int64_t sort_size = 1024;
  /// Whether utterances and batches come in a new order each epoch.
  bool shuffle = true;
  /// The most utterances in a batch by length; 0 sets no limit.
  std::int64_t batch_size_sample_max = 0;
  /// Gives an utterance that is longer than `batch_size` a batch of its own instead of rejecting it, as validation
  /// needs.
  bool keep_oversized = false;
  /// Gives the batches at most this many shapes, and one more for an epoch's remainder, as `graphed` needs. It takes
  /// the place of `sort_size`. Pad each batch to its `padded_length`.
  std::int64_t num_shapes = 0;
  /// Sorts by each length times a random factor within this share of 1, so that a corpus which is not much larger than
  /// `sort_size` gets other batches each epoch. It pads more.
  double length_jitter = 0;
};

/// The options of Loader.
struct LoaderOptions {
  /// Threads that build batches; with 0 the caller's thread does. The batches are the same either way.
  std::int64_t num_workers = 0;
  /// How many batches each worker may be ahead.
  std::int64_t prefetch_factor = 2;
  /// When the batches are bound for a GPU, pin their tensors on the workers. A batch type of the user's own takes
  /// part by having `Batch pin_memory() const`.
  bool pin_memory = true;
};

/// What an epoch's batches come to.
struct EpochPlan {
  /// The number of batches.
  std::int64_t batches = 0;
  /// The utterances in them.
  std::int64_t utterances = 0;
  /// How many pairs of a batch's size and its padded length there are.
  std::int64_t shapes = 0;
  /// Their lengths' sum.
  std::int64_t frames = 0;
  /// The same with the padding.
  std::int64_t padded_frames = 0;

  /// The share of the padded frames that is padding.
  double padding() const { return detail::padding_share(frames, padded_frames); }
};

/// The positions in the data set of one batch's utterances.
using Indices = std::vector<std::size_t>;

}  // namespace etude
