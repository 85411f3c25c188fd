// Groups utterances into batches of similar length, in one order that all ranks share.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/checksum.hpp"
#include "etude/core/error.hpp"
#include "etude/core/random.hpp"
#include "etude/core/state.hpp"
#include "etude/data/manifest.hpp"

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

namespace detail {

SamplerOptions check(const SamplerOptions& o);

/// Sums batches up.
struct EpochCounter {
  EpochPlan plan{};
  std::set<std::pair<std::size_t, std::int64_t>> shapes{};

  void add(const Indices& batch, std::int64_t padded_length,
           const std::function<std::int64_t(std::size_t)>& length_of) {
    ++plan.batches;
    plan.utterances += std::ssize(batch);
    plan.padded_frames += std::ssize(batch) * padded_length;
    shapes.emplace(batch.size(), padded_length);
    plan.shapes = std::ssize(shapes);
    for (const std::size_t index : batch) {
      plan.frames += length_of(index);
    }
  }
};

/// Makes batches of items by their lengths, for both samplers.
class BatchPacker {
 public:
  explicit BatchPacker(const SamplerOptions& options) : options_(check(options)) {}

  const SamplerOptions& options() const { return options_; }

  /// What an utterance counts for in a batch.
  std::int64_t length_of(std::int64_t source_len, std::int64_t target_len) const {
    return source_len + (options_.batch_type == BatchType::token ? target_len * 6 / 5 : 0);
  }
  bool is_oversized(std::int64_t length) const { return !options_.keep_oversized && !fits(1, length); }
  std::string why_oversized() const { return concat("longer than batch_size ", options_.batch_size); }

  /// Call it once before `pack`, with the number of items of each length, if `num_shapes` is set.
  void choose_shapes(const std::map<std::int64_t, std::int64_t>& histogram);

  /// Shuffles the items, packs them, and shuffles the batches. An item is a place in `lengths`.
  std::vector<Indices> pack(Indices items, const std::vector<std::int64_t>& lengths, Rng& rng) const;

  std::int64_t padded_length(std::int64_t longest, std::int64_t count) const;

  /// The options that the batches depend on.
  Facts fingerprint() const;

 private:
  struct BatchShape {
    std::int64_t length;
    std::int64_t count;
  };

  bool fits(std::int64_t count, std::int64_t longest) const;
  std::vector<Indices> pack_by_shape(const Indices& order, const std::vector<std::int64_t>& lengths) const;
  std::vector<Indices> pack_sorted(Indices order, const std::vector<std::int64_t>& lengths, Rng& rng) const;

  SamplerOptions options_;
  std::vector<BatchShape> shapes_;
};

}  // namespace detail

/// Every utterance that is not rejected appears exactly once in each epoch.
class BatchSampler {
 public:
  /// Batches a manifest by `source_len`, and carries its rejects on. Throws InputError for a bad option, or a length
  /// that it needs and the manifest lacks.
  BatchSampler(const Manifest& manifest, const SamplerOptions& options);

  /// Batches any data set by its lengths. A rejected item's key is its position. Throws InputError for a bad option or
  /// a negative length.
  BatchSampler(const std::vector<std::int64_t>& lengths, const SamplerOptions& options);

  /// The batches of an epoch, counted from 0. They depend on the seed, the epoch and the options alone.
  std::vector<Indices> batches(std::uint64_t seed, std::int64_t epoch) const;

  /// The length to pad a batch to: that of its shape, or without `num_shapes` that of its longest utterance.
  std::int64_t padded_length(const Indices& batch) const;

  /// The sums over an epoch's batches.
  EpochPlan plan(std::uint64_t seed = 0, std::int64_t epoch = 0) const;

  /// The number of utterances that are in a batch.
  std::size_t size() const { return kept_.size(); }
  /// Their length, if they are a manifest's and it gives that.
  std::optional<double> hours() const {
    return frames_ > 0 ? std::optional(static_cast<double>(frames_) / 360000) : std::nullopt;
  }

  /// The utterances that are in no batch.
  const std::vector<Reject>& rejects() const { return rejects_; }

  /// What the batches depend on, so that a resumed run can tell whether they are the same. The audio may move.
  Facts fingerprint() const;

 private:
  void choose_shapes();
  void admit(std::int64_t length, const std::string& key);

  detail::BatchPacker packer_;
  std::vector<Reject> rejects_;
  std::vector<std::int64_t> lengths_;
  Indices kept_;
  std::int64_t frames_ = 0;
  detail::Checksum content_;
  std::optional<detail::Checksum> content_without_paths_;  // if some keys were made from paths
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/order/batch_packer_impl.hpp"
#include "etude/data/detail/sampler_impl.hpp"
#endif
