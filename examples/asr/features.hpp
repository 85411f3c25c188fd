// A manifest's features: checked before training, and kept in memory as far as there is room.
#pragma once

#include <torch/torch.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "asr/fbank.hpp"
#include "etude/data/loader.hpp"
#include "etude/data/resample.hpp"
#include "etude/speech/audio.hpp"

namespace asr {

/// The training data's mean and standard deviation in each mel bin.
struct Cmvn {
  std::vector<float> mean{};
  std::vector<float> deviation{};

  torch::Tensor operator()(const torch::Tensor& features) const {
    return (features - torch::tensor(mean)) / torch::tensor(deviation);
  }
};

inline torch::Tensor compute_features(const etude::Utterance& utterance, const Fbank& fbank, double speed = 1) {
  try {
    return fbank(etude::change_speed(etude::read_audio(utterance, fbank.rate()), speed));
  } catch (const etude::InputError& error) {
    throw etude::InputError((utterance.file ? utterance.where() + ": " : "") + error.what());
  }
}

class FeatureStore {
 public:
  FeatureStore(Fbank fbank, double cache_bytes) : fbank_(std::move(fbank)), room_(cache_bytes) {}

  /// Sets each `source_len` to the true number of frames, where the recording's header can be read.
  /// Gives those that are well short of the manifest's length, as a file that was cut short is.
  std::vector<std::string> measure(etude::Manifest& manifest) const {
    std::vector<std::string> short_ones;
    for (etude::Utterance& utterance : manifest.utterances) {
      try {
        const std::int64_t samples = etude::count_samples(utterance, fbank_.rate());
        const std::int64_t length = samples * 100 / fbank_.rate();  // in the manifest's frames of 10 ms
        if (utterance.source_len > length + std::max<std::int64_t>(length / 50, utterance.rounded_duration ? 50 : 10)) {
          short_ones.push_back(utterance.source + " (" + std::to_string(length * 10) + " ms of " +
                               std::to_string(utterance.source_len * 10) + ", at " + utterance.where() + ")");
        }
        utterance.source_len = fbank_.frames_in(samples);
      } catch (const etude::InputError&) {
        // Long enough for its transcript, so that it is read, and what is wrong with it is said then.
        utterance.source_len = utterance.source_len > 0 ? utterance.source_len : 1 + (8 * std::ssize(utterance.target));
      }
    }
    return short_ones;
  }

  /// Reads every recording, so that a bad one is found now. It lets `allowed` of them pass, and counts that down.
  void survey(const etude::Manifest& manifest, std::int64_t workers, std::int64_t& allowed) {
    const etude::Loader loader(etude::BatchSampler(manifest, {.batch_size = 1, .sort_size = 0, .shuffle = false}),
                               [&](const etude::Indices& one, etude::Rng&) { return compute(manifest, one[0], 1); },
                               {.num_workers = workers});
    auto stream = loader.stream();
    for (const etude::Utterance& utterance : manifest.utterances) {
      const auto loaded = stream.next_loaded().value();
      if (loaded.batch) {
        add(utterance, *loaded.batch);
        continue;
      }
      first_fault_ = first_fault_.empty() ? loaded.unreadable.front().reason : first_fault_;
      if (--allowed < 0) {
        throw etude::InputError(loaded.unreadable.front().reason +
                                ". To train without a few such, raise train_conf.max_unreadable");
      }
    }
  }

  /// Not to be written to: it may be the cached tensor.
  torch::Tensor get(const etude::Manifest& manifest, std::size_t index, double speed) const {
    const auto cached = speed == 1 ? cache_.find(name_of(manifest[index])) : cache_.end();
    return cached != cache_.end() ? cached->second : compute(manifest, index, speed);
  }

  Cmvn cmvn() const {
    if (frames_ == 0) {
      throw etude::InputError("no training recording can be read. The first: " + first_fault_);
    }
    const auto listed = [](const torch::Tensor& tensor) {
      const torch::Tensor values = tensor.to(torch::kFloat);
      return std::vector<float>(values.data_ptr<float>(), values.data_ptr<float>() + values.numel());
    };
    const torch::Tensor mean = sums_[0] / frames_;
    return {listed(mean), listed((sums_[1] / frames_ - mean.square()).clamp_min(1e-4).sqrt())};
  }

 private:
  static std::string name_of(const etude::Utterance& utterance) { return utterance.where() + " " + utterance.key; }

  torch::Tensor compute(const etude::Manifest& manifest, std::size_t index, double speed) const {
    try {
      return compute_features(manifest[index], fbank_, speed);
    } catch (const etude::InputError& error) {
      throw etude::UnreadableUtterance(index, manifest[index].key, error.what());
    }
  }

  void add(const etude::Utterance& utterance, const torch::Tensor& features) {
    frames_ += features.size(0);
    const torch::Tensor exact = features.to(torch::kDouble);
    sums_ = sums_ + torch::stack({exact.sum(0), exact.square().sum(0)});
    room_ -= static_cast<double>(features.nbytes());
    if (room_ >= 0) {
      cache_[name_of(utterance)] = features;
    }
  }

  Fbank fbank_;
  double room_;
  std::string first_fault_;
  std::unordered_map<std::string, torch::Tensor> cache_;
  std::int64_t frames_ = 0;
  torch::Tensor sums_ = torch::zeros({}, torch::kDouble);  // of the values, and of their squares
};

}  // namespace asr
