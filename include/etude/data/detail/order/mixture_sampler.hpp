// The two orders in which a CorpusSampler gives a mixture's batches to a Loader.
#pragma once

#include "etude/data/detail/order/corpus_epochs.hpp"

namespace etude::detail {

/// Batches each epoch in windows.
class MixtureSampler : public AnySampler {
 public:
  explicit MixtureSampler(std::shared_ptr<const Mixture> mixture) : mixture_(std::move(mixture)) {}

  std::shared_ptr<const EpochBatches> batches(const EpochKey& key) const override {
    const std::scoped_lock lock(mutex_);
    if (!plan_ || plan_->planner.seed() != key.seed) {
      plan_ = std::make_shared<SharedPlan>(mixture_, key.seed);
    }
    return std::make_shared<const CorpusEpoch>(mixture_, plan_, key);
  }

  DataSize size() const override {
    return {mixture_->utterances(), static_cast<double>(mixture_->frames()) / mixture_->frames_per_hour()};
  }
  const std::vector<Reject>& rejects() const override { return mixture_->rejects(); }
  Facts fingerprint(std::int64_t batches_per_update) const override {
    return mixture_->fingerprint(batches_per_update);
  }

  std::vector<Reject> unreadable() const override {
    std::vector<Reject> all;
    for (const MixtureMember& member : mixture_->members()) {
      std::ranges::copy(member.corpus.unreadable(), std::back_inserter(all));
    }
    std::map<std::string, int> counts;  // the trainer counts each key once
    for (Reject& reject : all) {
      const int count = ++counts[reject.key];
      reject.key += count > 1 ? concat(" (", count, ")") : "";
    }
    for (const MixtureMember& member : mixture_->members()) {
      for (const auto& [place, fault] : member.faults()) {
        all.push_back({unique_key(member.base + place, fault.key), fault.reason});
      }
    }
    return all;
  }

  std::string unique_key(std::size_t index, const std::string& key) const override {
    return mixture_->members().size() == 1 && mixture_->at(index).has_key ? key
                                                                          : concat(key, " (utterance ", index + 1, ")");
  }

  std::map<std::string, double> hours_by_corpus(const Indices& batch) const override {
    std::map<std::string, double> hours;
    for (std::size_t i = 0; i < batch.size() && mixture_->members().size() > 1; ++i) {
      const std::size_t corpus = mixture_->member_of(batch[i]);
      const MixtureMember& member = mixture_->members()[corpus];
      hours[mixture_->names()[corpus]] +=
          static_cast<double>(member.source_len(batch[i] - member.base)) / mixture_->frames_per_hour();
    }
    return hours;
  }

 private:
  std::shared_ptr<const Mixture> mixture_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<SharedPlan> plan_;
};

/// Batches each epoch of one corpus whole, in the order that BatchSampler gives the corpus's manifest.
class WholeEpochSampler final : public MixtureSampler {
 public:
  /// `sampler` has the utterances at `places` of the corpus.
  WholeEpochSampler(std::shared_ptr<const Mixture> mixture, BatchSampler sampler, Indices places)
      : MixtureSampler(std::move(mixture)), sampler_(std::move(sampler)), places_(std::move(places)) {}

  std::shared_ptr<const EpochBatches> batches(const EpochKey& key) const override {
    std::vector<Indices> all = sampler_.batches(key.seed, key.epoch);
    for (Indices& batch : all) {
      std::ranges::for_each(batch, [this](std::size_t& item) { item = places_[item]; });
    }
    return std::make_shared<const ListedBatches>(std::move(all));
  }

  Facts fingerprint(std::int64_t /*batches_per_update*/) const override { return sampler_.fingerprint(); }
  /// `read_manifest` has made the keys unique.
  std::string unique_key(std::size_t /*index*/, const std::string& key) const override { return key; }

 private:
  BatchSampler sampler_;
  Indices places_;
};

}  // namespace etude::detail
