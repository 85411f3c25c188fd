// Groups utterances into batches of similar length, in one order that all ranks share.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/detail/checksum.hpp"
#include "etude/data/detail/order/batch_packer.hpp"
#include "etude/data/manifest.hpp"

namespace etude {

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
  /// The hours of speech in those utterances, if a manifest has given their lengths.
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
#include "etude/data/detail/sampler_impl.hpp"
#endif
