// A speech workload as files, so that every contender gets the same model, weights and batches.
#pragma once

#include <etude/etude.hpp>
#include <filesystem>
#include <fstream>
#include <utility>
#include <vector>

#include "asr/ctc_model.hpp"

namespace bench {

struct SpeechWork {
  /// `encoder_conf`.
  nlohmann::json encoder = nlohmann::json::object();
  double interctc_weight = 0;
  /// Each batch's utterances' lengths, in frames.
  std::vector<std::vector<std::int64_t>> lengths{};
  /// Updates at the start of a round that are not timed.
  int warm_up = 2;
  int threads = 1;
  std::string device = "cpu";
  bool bf16 = false;
  std::int64_t pad_multiple = 8;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(SpeechWork, encoder, interctc_weight, lengths, warm_up, threads, device, bf16,
                                 pad_multiple)

  static constexpr std::int64_t kTokens = 30;
  static constexpr double kRate = 1e-4;
  static constexpr double kClip = 5;

  std::shared_ptr<asr::CtcModelImpl> make_model() const {
    std::vector<std::string> symbols(kTokens);
    for (std::size_t i = 0; i < symbols.size(); ++i) {
      symbols[i] = std::string(1, static_cast<char>('A' + i));
    }
    const auto options = etude::options_from<asr::EncoderOptions>(etude::Section({encoder}));
    return std::make_shared<asr::CtcModelImpl>(
        asr::ModelOptions{.encoder = options, .interctc_weight = interctc_weight}, asr::Tokens(symbols));
  }

  void write(const std::filesystem::path& dir) const {
    torch::manual_seed(0);
    etude::save_pt(dir / "weights.pt", etude::ModuleView(make_model()).state_dict());
    etude::NamedTensors tensors;
    for (std::size_t i = 0; i < lengths.size(); ++i) {
      std::vector<torch::Tensor> speech;
      std::vector<torch::Tensor> text;
      for (const std::int64_t frames : lengths[i]) {
        speech.push_back(torch::randn({frames, 80}));
        text.push_back(torch::randint(2, kTokens, {frames / 16}, torch::kLong));
      }
      tensors.emplace_back(etude::detail::concat(i, ".speech"), etude::pad(speech, 0, pad_multiple).values);
      tensors.emplace_back(etude::detail::concat(i, ".text"), etude::pad(text).values);
    }
    etude::save_pt(dir / "batches.pt", tensors);
    std::ofstream(dir / "work.json") << nlohmann::json(*this);
  }

  std::vector<etude::SpeechBatch> read_batches(const std::filesystem::path& dir) const {
    const etude::WeightsFile file(dir / "batches.pt");
    const auto padded = [&](std::size_t i, const char* part, std::vector<std::int64_t> sizes) {
      return etude::Padded{file.read(etude::detail::concat(i, part)), torch::tensor(sizes), std::move(sizes)};
    };
    std::vector<etude::SpeechBatch> batches;
    for (std::size_t i = 0; i < lengths.size(); ++i) {
      std::vector<std::int64_t> tokens = lengths[i];
      std::ranges::for_each(tokens, [](std::int64_t& frames) { frames /= 16; });
      batches.push_back({.speech = padded(i, ".speech", lengths[i]), .text = padded(i, ".text", tokens)});
    }
    return batches;
  }
};

/// Batches as etude's sampler makes them from lengths between `shortest` and `longest`.
inline std::vector<std::vector<std::int64_t>> sampled_lengths(std::size_t count, std::int64_t shortest,
                                                              std::int64_t longest, std::int64_t budget) {
  etude::Rng rng(1);
  std::vector<std::int64_t> all(count * budget / shortest);
  std::ranges::generate(all, [&] { return rng.integer(shortest, longest); });
  std::vector<std::vector<std::int64_t>> batches;
  for (const etude::Indices& indices :
       etude::BatchSampler(all, {.batch_type = etude::BatchType::length, .batch_size = budget}).batches(0, 0)) {
    std::ranges::transform(indices, std::back_inserter(batches.emplace_back()), [&](std::size_t i) { return all[i]; });
  }
  batches.resize(count);
  return batches;
}

/// The model and the batch size of examples/asr/conf/an4.yaml, on lengths like AN4's.
inline SpeechWork demo_work() {
  return {.encoder = {{"output_size", 64},
                      {"linear_units", 256},
                      {"num_blocks", 4},
                      {"cnn_module_kernel", 31},
                      {"subsampling_channels", 16},
                      {"dropout_rate", 0},
                      {"macaron_style", false},
                      {"positional_encoding", false},
                      {"distance_penalty", 0.5}},
          .interctc_weight = 0.3,
          .lengths = sampled_lengths(120, 100, 450, 1500),
          .warm_up = 10};
}

}  // namespace bench
