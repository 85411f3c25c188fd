// Batches one corpus, or a mixture of several, in one order that all ranks share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "etude/data/corpus.hpp"
#include "etude/data/detail/order/any_sampler.hpp"
#include "etude/data/sampler.hpp"

namespace etude {

namespace detail {
class SpeechSource;
}

/// BatchSampler's counterpart for indexed corpora. It plans a few thousand utterances at a time, so its memory does not
/// grow with the corpus. Each corpus is gone through whole, in a new order each time, before any of it comes again. The
/// batches follow from the seed, the epoch and the options alone. Copies are cheap, and any thread may call a sampler.
class CorpusSampler {
 public:
  /// Throws InputError for an option that is out of range.
  CorpusSampler(Corpus corpus, const SamplerOptions& batching, const EpochOptions& options = {});
  /// A mixture. Throws InputError also for a corpus of which nothing is left, and for a weight that is not positive.
  CorpusSampler(std::vector<WeightedCorpus> corpora, const SamplerOptions& batching, const EpochOptions& options = {});

  /// The utterance for one of a batch's indices. Its `corpus` is a place in `names()`. Throws InputError if the
  /// utterance's shard or archive has been rewritten since it was indexed.
  Utterance operator[](std::size_t index) const;

  /// Each corpus's name.
  const std::vector<std::string>& names() const;
  /// Each corpus's share of the hours. They add up to 1.
  const std::vector<double>& shares() const;

  /// The length to pad a batch to: that of its shape, or without `num_shapes` that of its longest utterance.
  std::int64_t padded_length(const Indices& batch) const;
  /// The sums over an epoch's batches. With `epoch_updates`, an update counts as one batch here.
  EpochPlan plan(std::uint64_t seed = 0, std::int64_t epoch = 0) const;

 private:
  template <class Batch>
  friend class Loader;
  friend class detail::SpeechSource;

  /// Batches each epoch whole, as BatchSampler would batch the utterances that the corpus keeps.
  static CorpusSampler whole(const Corpus& corpus, const SamplerOptions& batching);

  std::shared_ptr<const detail::Mixture> mixture_;
  std::shared_ptr<const detail::AnySampler> sampler_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/corpus_sampler_impl.hpp"
#endif
