// A manifest's features: checked before training, and kept in memory as far as there is room.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "etude/speech/detail/recordings.hpp"

namespace etude::detail {

class FeatureCache {
 public:
  FeatureCache(std::shared_ptr<const Frontend> frontend, double bytes) : frontend_(std::move(frontend)), room_(bytes) {}

  const Frontend& frontend() const { return *frontend_; }

  /// Reads every recording, so that a bad one is found now. It lets `allowed` of them pass, and counts that down.
  void fill(const Manifest& manifest, std::int64_t workers, std::int64_t& allowed, ProgressTask& task) {
    const auto compute = [&](const Indices& one, Rng& rng) {
      Entry entry{.samples = read(one[0], manifest[one[0]])};
      entry.features = frontend_->forward(entry.samples, rng);
      return entry;
    };
    const Loader loader(BatchSampler(manifest, {.batch_size = 1, .sort_size = 0, .shuffle = false}), compute,
                        {.num_workers = workers});
    auto stream = loader.stream();
    for (const Utterance& utterance : manifest.utterances) {
      auto loaded = stream.next_loaded().value();
      task.advance(1, std::ssize(manifest.utterances));
      if (loaded.batch) {
        add(utterance, std::move(*loaded.batch));
        continue;
      }
      statistics_.note_fault(loaded.unreadable.front().reason);
      if (--allowed < 0) {
        throw InputError(loaded.unreadable.front().reason +
                         ". To train without a few such, raise train_conf.max_unreadable");
      }
    }
  }

  /// Not to be written to: it may be the cached tensor.
  at::Tensor get(std::size_t index, const Utterance& utterance, double speed, Rng& rng) const {
    const auto found = entries_.find(name_of(utterance));
    const Entry* entry = found != entries_.end() ? &found->second : nullptr;
    if (entry != nullptr && entry->features.defined() && speed == 1) {
      return entry->features;
    }
    const bool has_samples = entry != nullptr && !entry->features.defined();
    return frontend_->forward(change_speed(has_samples ? entry->samples : read(index, utterance), speed), rng);
  }

  Cmvn cmvn() const { return statistics_.cmvn(); }

 private:
  /// The cache keeps the features, or the samples where the features are random or larger.
  struct Entry {
    std::vector<float> samples{};
    at::Tensor features{};
  };

  static std::string name_of(const Utterance& utterance) { return utterance.where() + " " + utterance.key; }

  std::vector<float> read(std::size_t index, const Utterance& utterance) const {
    return or_unreadable(index, utterance, [&] { return read_audio(utterance, frontend_->sample_rate()); });
  }

  void add(const Utterance& utterance, Entry entry) {
    statistics_.add(entry.features);
    const bool keep_samples = frontend_->is_random() || entry.features.numel() > std::ssize(entry.samples);
    room_ -= static_cast<double>(keep_samples ? entry.samples.size() * sizeof(float) : entry.features.nbytes());
    if (room_ >= 0) {
      entry.samples.shrink_to_fit();
      entries_[name_of(utterance)] =
          keep_samples ? Entry{.samples = std::move(entry.samples)} : Entry{.features = entry.features};
    }
  }

  std::shared_ptr<const Frontend> frontend_;
  double room_;
  std::unordered_map<std::string, Entry> entries_;
  FeatureStatistics statistics_;
};

}  // namespace etude::detail
