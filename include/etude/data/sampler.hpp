// Groups utterances into batches of similar length, in one order that all ranks share.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/core/random.hpp"
#include "etude/core/state.hpp"
#include "etude/data/manifest.hpp"
#include "etude/detail/core/checksum.hpp"

namespace etude {

/// What `batch_size` counts.
enum class BatchType : std::uint8_t {
  example,  ///< utterances
  length,   ///< padded frames: the longest utterance's length times the number of utterances
  token,    ///< the same, with 1.2 times each transcript's length added to its utterance's, as in ESPnet
};

/// The options of BatchSampler.
struct SamplerOptions {
  BatchType batch_type = BatchType::example;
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

/// What an epoch's batches come to.
struct EpochPlan {
  std::int64_t batches = 0;
  std::int64_t utterances = 0;
  /// How many pairs of a batch's size and its padded length there are.
  std::int64_t shapes = 0;
  std::int64_t frames = 0;
  std::int64_t padded_frames = 0;

  /// The share of the padded frames that is padding.
  double padding() const { return detail::padding_share(frames, padded_frames); }
};

namespace detail {

SamplerOptions check(const SamplerOptions& o);

}  // namespace detail

/// The positions in the data set of one batch's utterances.
using Indices = std::vector<std::size_t>;

/// Every utterance that is not rejected appears exactly once in each epoch.
class BatchSampler {
 public:
  /// Batches a manifest by `source_len`, and carries its rejects on.
  BatchSampler(const Manifest& manifest, const SamplerOptions& options);

  /// Batches any data set by its lengths. A rejected item's key is its position.
  BatchSampler(const std::vector<std::int64_t>& lengths, const SamplerOptions& options);

  /// The batches of an epoch, counted from 0. They depend on the seed, the epoch and the options alone.
  std::vector<Indices> batches(std::uint64_t seed, std::int64_t epoch) const;

  /// The length to pad a batch to: that of its shape, or without `num_shapes` that of its longest utterance.
  std::int64_t padded_length(const Indices& batch) const;

  /// The sums over an epoch's batches.
  EpochPlan plan(std::uint64_t seed = 0, std::int64_t epoch = 0) const;

  /// The utterances that are in no batch.
  const std::vector<Reject>& rejects() const { return rejects_; }

  /// What the batches depend on, so that a resumed run can tell whether they are the same. The audio may move.
  Facts fingerprint() const;

 private:
  struct BatchShape {
    std::int64_t length;
    std::int64_t count;
  };

  void choose_shapes();
  std::vector<Indices> pack_by_shape(const Indices& order) const;
  void admit(std::int64_t length, const std::string& key);
  bool fits(std::int64_t count, std::int64_t longest) const;
  std::vector<Indices> pack_sorted(Indices order, Rng& rng) const;

  SamplerOptions options_;
  std::vector<Reject> rejects_;
  std::vector<std::int64_t> lengths_;
  Indices kept_;
  std::vector<BatchShape> shapes_;
  detail::Checksum content_;
  std::optional<detail::Checksum> content_without_paths_;  // if some keys were made from paths
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/detail/data/sampler_impl.hpp"
#endif
