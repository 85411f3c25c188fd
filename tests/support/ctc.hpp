// The example's Conformer at a tiny size, and random speech for it.
#pragma once

#include "asr/own/model.hpp"
#include "etude/speech/augment.hpp"
#include "support/testing.hpp"

namespace testing {

inline std::shared_ptr<asr::AsrModelImpl> make_ctc(double dropout = 0.1, std::uint64_t seed = 3, bool recompute = false,
                                                   bool graphed = false) {
  torch::manual_seed(seed);
  const asr::EncoderOptions encoder{.output_size = 16,
                                    .attention_heads = 2,
                                    .linear_units = 16,
                                    .num_blocks = 2,
                                    .cnn_module_kernel = 3,
                                    .subsampling_channels = 2,
                                    .dropout_rate = dropout};
  return std::make_shared<asr::AsrModelImpl>(
      asr::ModelOptions{
          .n_mels = 12, .encoder = encoder, .interctc_weight = 0.3, .recompute = recompute, .graphed = graphed},
      etude::AlphabetTokenizer({"<blank>", "?", " ", "A", "B", "C"}));
}

/// Utterance `index` is always the same, and of 24 to 60 frames unless `frames` says otherwise.
inline etude::SpeechBatch speech_of(const etude::Indices& indices, etude::Rng& rng, std::int64_t frames = 0) {
  std::vector<std::string> keys;
  std::vector<Tensor> speech;
  std::vector<Tensor> text;
  for (const std::size_t index : indices) {
    const at::Generator generator = etude::Rng(index).generator();
    const Tensor plain =
        torch::randn({frames > 0 ? frames : 24 + static_cast<std::int64_t>(index * 7 % 37), 12}, generator);
    keys.push_back("u" + std::to_string(index));
    speech.push_back(etude::augment(plain, rng.uniform(0.9, 1.1), 24, {.num_freq_mask = 1, .max_freq_mask = 3}, rng));
    text.push_back(torch::randint(2, 6, {3}, generator, torch::kLong));
  }
  return {keys, etude::pad(speech), etude::pad(text)};
}

inline etude::Loader<etude::SpeechBatch> speech_loader(std::size_t utterances, std::int64_t workers = 0) {
  std::vector<std::int64_t> lengths(utterances);
  for (std::size_t index = 0; index < utterances; ++index) {
    lengths[index] = 24 + static_cast<std::int64_t>(index * 7 % 37);
  }
  return {etude::BatchSampler(lengths, {.batch_type = etude::BatchType::length, .batch_size = 150, .sort_size = 8}),
          [](const etude::Indices& indices, etude::Rng& rng) { return speech_of(indices, rng); },
          {.num_workers = workers}};
}

}  // namespace testing
