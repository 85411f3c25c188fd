// The definitions for etude/data/corpus_sampler.hpp.
#pragma once

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "etude/data/corpus_sampler.hpp"
#include "etude/data/detail/order/corpus_epochs.hpp"

namespace etude {

ETUDE_INLINE CorpusSampler::CorpusSampler(Corpus corpus, const SamplerOptions& batching, const EpochOptions& options)
    : CorpusSampler(std::vector<WeightedCorpus>{WeightedCorpus{std::move(corpus)}}, batching, options) {}

ETUDE_INLINE CorpusSampler::CorpusSampler(std::vector<WeightedCorpus> corpora, const SamplerOptions& batching,
                                          const EpochOptions& options)
    : mixture_(std::make_shared<const detail::Mixture>(std::move(corpora), batching, options)),
      sampler_(std::make_shared<const detail::MixtureSampler>(mixture_)) {}

ETUDE_INLINE Utterance CorpusSampler::operator[](std::size_t index) const { return mixture_->at(index); }

ETUDE_INLINE const std::vector<std::string>& CorpusSampler::names() const { return mixture_->names(); }

ETUDE_INLINE const std::vector<double>& CorpusSampler::shares() const { return mixture_->shares(); }

ETUDE_INLINE std::int64_t CorpusSampler::padded_length(const Indices& batch) const {
  std::int64_t longest = 0;
  for (const std::size_t index : batch) {
    longest = std::max(longest, mixture_->length_of(mixture_->entry(index)));
  }
  return mixture_->packer().padded_length(longest, std::ssize(batch));
}

ETUDE_INLINE EpochPlan CorpusSampler::plan(std::uint64_t seed, std::int64_t epoch) const {
  const auto batches = sampler_->batches({seed, epoch});
  detail::EpochCounter counter;
  for (std::size_t i = 0, size = batches->size(); i < size; ++i) {
    const Indices batch = batches->at(i);
    counter.add(batch, padded_length(batch),
                [this](std::size_t index) { return mixture_->length_of(mixture_->entry(index)); });
  }
  return counter.plan;
}

}  // namespace etude
