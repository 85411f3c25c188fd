// A manifest's features: checked before training, and kept in memory as far as there is room.
#pragma once

#include <torch/torch.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "asr/audio.hpp"
#include "asr/fbank.hpp"
#include "etude/data/loader.hpp"

namespace asr {

/// The training data's mean and standard deviation in each mel bin.
struct Cmvn {
  std::vector<float> mean{};
  std::vector<float> deviation{};

  torch::Tensor operator()(const torch::Tensor& features) const {
    return (features - torch::tensor(mean)) / torch::tensor(deviation);
  }
};

/// A relative path is looked for in the working folder, as FunASR does, and then beside the manifest.
inline torch::Tensor compute_features(const etude::Utterance& utterance, const Fbank& fbank) {
  std::filesystem::path path = utterance.source;
  std::error_code code;
  if (utterance.file && !std::filesystem::exists(path, code)) {
    const auto beside = std::filesystem::path(*utterance.file).parent_path() / path;
    path = std::filesystem::exists(beside, code) ? beside : path;
  }
  try {
    return fbank(read_audio(path, fbank.rate()));
  } catch (const etude::InputError& error) {
    throw etude::InputError((utterance.file ? utterance.where() + ": " : "") + error.what());
  }
}

class FeatureStore {
 public:
  /// Reads every recording, so that a bad one is found now, and sets each `source_len` to its true number of frames.
  FeatureStore(etude::Manifest& manifest, Fbank fbank, std::int64_t workers, double cache_bytes)
      : fbank_(std::move(fbank)) {
    const etude::Loader loader(
        etude::BatchSampler(manifest, {.batch_size = 1, .sort_size = 0, .shuffle = false}),
        [&](const etude::Indices& one, etude::Rng&) { return compute_features(manifest[one[0]], fbank_); },
        {.num_workers = workers});
    auto utterance = manifest.utterances.begin();
    for (const torch::Tensor& features : loader) {
      utterance->source_len = features.size(0);
      frames_ += features.size(0);
      const torch::Tensor exact = features.to(torch::kDouble);
      sums_ = sums_ + torch::stack({exact.sum(0), exact.square().sum(0)});
      cache_bytes -= static_cast<double>(features.nbytes());
      if (cache_bytes >= 0) {
        cache_[utterance->key] = features;
      }
      ++utterance;
    }
  }

  /// Not to be written to: it may be the cached tensor.
  torch::Tensor operator[](const etude::Utterance& utterance) const {
    const auto cached = cache_.find(utterance.key);
    return cached != cache_.end() ? cached->second : compute_features(utterance, fbank_);
  }

  Cmvn cmvn() const {
    const auto listed = [](const torch::Tensor& tensor) {
      const torch::Tensor values = tensor.to(torch::kFloat);
      return std::vector<float>(values.const_data_ptr<float>(), values.const_data_ptr<float>() + values.numel());
    };
    const torch::Tensor mean = sums_[0] / frames_;
    return {listed(mean), listed((sums_[1] / frames_ - mean.square()).clamp_min(1e-4).sqrt())};
  }

 private:
  Fbank fbank_;
  std::unordered_map<std::string, torch::Tensor> cache_;
  std::int64_t frames_ = 0;
  torch::Tensor sums_ = torch::zeros({}, torch::kDouble);  // of the values, and of their squares
};

}  // namespace asr
