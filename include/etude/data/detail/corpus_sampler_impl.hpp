// The definitions for etude/data/corpus_sampler.hpp.
#pragma once

#include "etude/data/corpus_sampler.hpp"
#include "etude/data/detail/order/mixture_sampler.hpp"

namespace etude {

ETUDE_INLINE CorpusSampler::CorpusSampler(Corpus corpus, const SamplerOptions& batching, const EpochOptions& options)
    : CorpusSampler(std::vector<WeightedCorpus>{WeightedCorpus{std::move(corpus)}}, batching, options) {}

ETUDE_INLINE CorpusSampler::CorpusSampler(std::vector<WeightedCorpus> corpora, const SamplerOptions& batching,
                                          const EpochOptions& options)
    : mixture_(std::make_shared<const detail::Mixture>(std::move(corpora), batching, options)),
      sampler_(std::make_shared<const detail::MixtureSampler>(mixture_)) {}

ETUDE_INLINE CorpusSampler CorpusSampler::whole(const Corpus& corpus, const SamplerOptions& batching) {
  const detail::MixtureMember all{corpus};
  Indices places;
  for (std::size_t place = 0; place < corpus.size(); ++place) {
    if (all.keeps(place)) {
      places.push_back(place);
    }
  }
  Manifest kept;
  corpus.for_each([&](const Utterance& utterance) { kept.utterances.push_back(utterance); });
  CorpusSampler sampler(corpus, batching);
  sampler.sampler_ = std::make_shared<const detail::WholeEpochSampler>(sampler.mixture_, BatchSampler(kept, batching),
                                                                       std::move(places));
  return sampler;
}

ETUDE_INLINE Utterance CorpusSampler::operator[](std::size_t index) const { return mixture_->to_read(index); }

ETUDE_INLINE const std::vector<std::string>& CorpusSampler::names() const { return mixture_->names(); }

ETUDE_INLINE const std::vector<double>& CorpusSampler::shares() const { return mixture_->shares(); }

ETUDE_INLINE std::int64_t CorpusSampler::padded_length(const Indices& batch) const {
  return mixture_->packer().padded_length(batch, [this](std::size_t index) { return mixture_->length_of(index); });
}

ETUDE_INLINE EpochPlan CorpusSampler::plan(std::uint64_t seed, std::int64_t epoch) const {
  const auto batches = sampler_->batches({seed, epoch});
  const auto length_of = [this](std::size_t index) { return mixture_->length_of(index); };
  return mixture_->packer().plan(batches->size(), [&](std::size_t i) { return batches->at(i); }, length_of);
}

}  // namespace etude
