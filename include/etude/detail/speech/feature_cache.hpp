// A manifest's features: checked before training, and kept in memory as far as there is room.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "etude/data/loader.hpp"
#include "etude/data/resample.hpp"
#include "etude/speech/audio.hpp"
#include "etude/speech/cmvn.hpp"
#include "etude/speech/frontend.hpp"

namespace etude::detail {

/// An error names the manifest's line.
inline std::vector<float> samples_of(const Utterance& utterance, int rate) {
  try {
    return read_audio(utterance, rate);
  } catch (const InputError& error) {
    throw InputError((utterance.file ? utterance.where() + ": " : "") + error.what());
  }
}

class FeatureCache {
 public:
  FeatureCache(std::shared_ptr<const Frontend> frontend, double bytes) : frontend_(std::move(frontend)), room_(bytes) {
    require_option(frontend_ != nullptr, "the front end", "null", "a Frontend, such as an Fbank");
  }

  const Frontend& frontend() const { return *frontend_; }

  /// Reads every recording, so that a bad one is found now. It lets `allowed` of them pass, and counts that down.
  void fill(const Manifest& manifest, std::int64_t workers, std::int64_t& allowed) {
    const auto compute = [&](const Indices& one, Rng& rng) {
      Entry entry{.samples = read(manifest, one[0])};
      entry.features = frontend_->forward(entry.samples, rng);
      return entry;
    };
    const Loader loader(BatchSampler(manifest, {.batch_size = 1, .sort_size = 0, .shuffle = false}), compute,
                        {.num_workers = workers});
    auto stream = loader.stream();
    for (const Utterance& utterance : manifest.utterances) {
      auto loaded = stream.next_loaded().value();
      if (loaded.batch) {
        add(utterance, std::move(*loaded.batch));
        continue;
      }
      first_fault_ = first_fault_.empty() ? loaded.unreadable.front().reason : first_fault_;
      if (--allowed < 0) {
        throw InputError(loaded.unreadable.front().reason +
                         ". To train without a few such, raise train_conf.max_unreadable");
      }
    }
  }

  /// Not to be written to: it may be the cached tensor.
  at::Tensor get(const Manifest& manifest, std::size_t index, double speed, Rng& rng) const {
    const auto found = entries_.find(name_of(manifest[index]));
    const Entry* entry = found != entries_.end() ? &found->second : nullptr;
    if (entry != nullptr && entry->features.defined() && speed == 1) {
      return entry->features;
    }
    const bool has_samples = entry != nullptr && !entry->features.defined();
    return frontend_->forward(change_speed(has_samples ? entry->samples : read(manifest, index), speed), rng);
  }

  Cmvn cmvn() const {
    if (frames_ == 0) {
      throw InputError("no training recording can be read. The first: " + first_fault_);
    }
    const auto listed = [](const at::Tensor& tensor) {
      const at::Tensor values = tensor.to(at::kFloat);
      return std::vector<float>(values.data_ptr<float>(), values.data_ptr<float>() + values.numel());
    };
    const at::Tensor mean = sums_[0] / frames_;
    return {listed(mean), listed((sums_[1] / frames_ - mean.square()).clamp_min(1e-4).sqrt())};
  }

 private:
  /// The cache keeps the features, or the samples where the features are random or larger.
  struct Entry {
    std::vector<float> samples{};
    at::Tensor features{};
  };

  static std::string name_of(const Utterance& utterance) { return utterance.where() + " " + utterance.key; }

  std::vector<float> read(const Manifest& manifest, std::size_t index) const {
    try {
      return samples_of(manifest[index], frontend_->sample_rate());
    } catch (const InputError& error) {
      throw UnreadableUtterance(index, manifest[index].key, error.what());
    }
  }

  void add(const Utterance& utterance, Entry entry) {
    frames_ += entry.features.size(0);
    const at::Tensor exact = entry.features.to(at::kDouble);
    sums_ = sums_ + torch::stack({exact.sum(0), exact.square().sum(0)});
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
  std::string first_fault_;
  std::unordered_map<std::string, Entry> entries_;
  std::int64_t frames_ = 0;
  at::Tensor sums_ = torch::zeros({}, at::kDouble);  // of the values, and of their squares
};

}  // namespace etude::detail
