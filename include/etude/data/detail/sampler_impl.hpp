// The definitions for etude/data/sampler.hpp.
#pragma once

#include <algorithm>

#include "etude/core/detail/data_checksums.hpp"
#include "etude/data/sampler.hpp"

namespace etude {

ETUDE_INLINE BatchSampler::BatchSampler(const Manifest& manifest, const SamplerOptions& options)
    : packer_(options), rejects_(manifest.rejects) {
  if (!std::ranges::all_of(manifest.utterances, &Utterance::has_key)) {
    content_without_paths_.emplace();
  }
  for (const Utterance& utterance : manifest.utterances) {
    if (utterance.source_len <= 0 && options.batch_type != BatchType::example) {
      throw InputError(utterance.where() + ": no \"source_len\": add it, in frames of 10 ms, or batch by example");
    }
    admit(packer_.length_of(utterance.source_len, utterance.target_len), utterance.key);
    frames_ += packer_.is_oversized(lengths_.back()) ? 0 : utterance.source_len;
    content_.add(utterance.target).add("\n");
    if (content_without_paths_) {
      const std::string name =
          utterance.has_key ? utterance.key : std::filesystem::path(utterance.source).stem().string();
      content_without_paths_->add(name).add(detail::little_endian(lengths_.back()));
      content_without_paths_->add(utterance.target).add("\n");
    }
  }
  choose_shapes();
}

ETUDE_INLINE BatchSampler::BatchSampler(const std::vector<std::int64_t>& lengths, const SamplerOptions& options)
    : packer_(options) {
  for (const std::int64_t length : lengths) {
    detail::require_option(length >= 0, "a length", length, "0 or more");
    admit(length, std::to_string(lengths_.size()));
  }
  choose_shapes();
}

ETUDE_INLINE std::vector<Indices> BatchSampler::batches(std::uint64_t seed, std::int64_t epoch) const {
  Rng rng(detail::derive_seed(seed, detail::Draw::order, epoch, 0));
  return packer_.pack(kept_, lengths_, rng);
}

ETUDE_INLINE std::int64_t BatchSampler::padded_length(const Indices& batch) const {
  return packer_.padded_length(batch, [this](std::size_t index) { return lengths_.at(index); });
}

ETUDE_INLINE EpochPlan BatchSampler::plan(std::uint64_t seed, std::int64_t epoch) const {
  const std::vector<Indices> all = batches(seed, epoch);
  const auto length_of = [this](std::size_t index) { return lengths_[index]; };
  return packer_.plan(all.size(), [&](std::size_t i) { return all[i]; }, length_of);
}

ETUDE_INLINE Facts BatchSampler::fingerprint() const {
  using detail::concat;
  const std::string other = content_without_paths_ ? concat(detail::kWithoutPaths, content_without_paths_->text()) : "";
  Facts facts = packer_.fingerprint();
  facts["utterances"] = concat(lengths_.size(), " (", detail::kChecksum, content_.text(), other, ")");
  return facts;
}

ETUDE_INLINE void BatchSampler::choose_shapes() {
  if (packer_.options().num_shapes == 0 || kept_.empty()) {
    return;
  }
  std::map<std::int64_t, std::int64_t> histogram;
  for (const std::size_t index : kept_) {
    ++histogram[lengths_[index]];
  }
  packer_.choose_shapes(histogram);
}

ETUDE_INLINE void BatchSampler::admit(std::int64_t length, const std::string& key) {
  content_.add(key).add(detail::little_endian(length));
  if (packer_.is_oversized(length)) {
    rejects_.push_back({.key = key, .reason = packer_.why_oversized()});
  } else {
    kept_.push_back(lengths_.size());
  }
  lengths_.push_back(length);
}

}  // namespace etude
