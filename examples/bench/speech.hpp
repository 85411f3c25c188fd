// A speech workload as files, so that every contender gets the same model, weights and batches.
#pragma once

#include <etude/etude.hpp>
#include <filesystem>
#include <fstream>
#include <utility>
#include <vector>

#include "asr/own/model.hpp"

namespace bench {

/// The seeds that the first batches of a run get, as a model sees them.
inline std::vector<std::uint64_t> seeds_of_batches(std::int64_t count) {
  std::vector<std::uint64_t> seeds;
  const auto step = [&seeds](torch::nn::Linear& layer, const torch::Tensor& x) {
    seeds.push_back(at::globalContext().defaultGenerator(at::kCPU).current_seed());
    return etude::StepOutput{layer(x).sum()};
  };
  etude::Trainer{etude::with_loss(torch::nn::Linear(1, 1), step), etude::Sgd{}, etude::ConstantLr{},
                 etude::OneDevicePolicy{torch::kCPU}}
      .fit(std::vector(count, torch::ones({1, 1})), {.max_epoch = 1, .own_generator = false});
  return seeds;
}

/// Each batch's utterances' lengths in frames, and the length that it is padded to.
struct BatchLengths {
  std::vector<std::int64_t> sizes{};
  std::int64_t padded = 0;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(BatchLengths, sizes, padded)
};

struct SpeechWork {
  /// `encoder_conf`.
  nlohmann::json encoder = nlohmann::json::object();
  double interctc_weight = 0;
  std::int64_t tokens = 30;
  std::vector<BatchLengths> batches{};
  /// How often a round goes through them.
  std::int64_t passes = 1;
  /// Updates at the start of a round that are not timed.
  std::int64_t warm_up = 2;
  int threads = 1;
  std::string device = "cpu";
  bool bf16 = false;
  /// Where etude writes a trace of the first three timed updates, if anywhere.
  std::string trace{};
  /// Whether it is a rehearsal, in which torch.compile calls no compiler.
  bool small = false;
  /// etude's seed for each batch, so that without the kernels the peers drop out the same units. `write` sets them.
  std::vector<std::uint64_t> seeds{};
  /// If it is not null, the model is FunASR's Paraformer, and this has the changes to the recipe for AN4.
  nlohmann::json paraformer{};
  std::int64_t input_size = 80;
  std::int64_t frames_per_token = 16;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(SpeechWork, encoder, interctc_weight, tokens, batches, passes, warm_up, threads,
                                 device, bf16, trace, small, seeds, paraformer, input_size, frames_per_token)

  static constexpr double kRate = 1e-4;
  static constexpr double kClip = 5;

  double pad_id() const { return paraformer.is_null() ? 0 : -1; }
  std::int64_t count() const { return passes * std::ssize(batches); }

  /// The mean over the batches that are timed, without padding.
  double frames_per_batch() const {
    double frames = 0;
    for (std::int64_t i = warm_up; i < count(); ++i) {
      frames += static_cast<double>(c10::sum_integers(batches[i % batches.size()].sizes));
    }
    return frames / static_cast<double>(count() - warm_up);
  }

  std::shared_ptr<asr::AsrModelImpl> make_model(bool graphed = false) const {
    std::vector<std::string> symbols(tokens);
    for (std::size_t i = 0; i < symbols.size(); ++i) {
      symbols[i] = std::to_string(i);
    }
    const auto options = etude::options_from<asr::EncoderOptions>(etude::Section({encoder}));
    return std::make_shared<asr::AsrModelImpl>(
        asr::ModelOptions{.encoder = options, .interctc_weight = interctc_weight, .graphed = graphed},
        etude::AlphabetTokenizer(symbols));
  }

  void write(const std::filesystem::path& dir) {
    torch::manual_seed(0);
    if (paraformer.is_null()) {
      etude::save_pt(dir / "weights.pt", etude::ModuleView(make_model()).state_dict());
    }
    etude::NamedTensors tensors;
    for (std::size_t i = 0; i < batches.size(); ++i) {
      std::vector<torch::Tensor> speech;
      std::vector<torch::Tensor> text;
      for (const std::int64_t frames : batches[i].sizes) {
        speech.push_back(torch::randn({frames, input_size}));
        text.push_back(torch::randint(2, tokens, {frames / frames_per_token}, torch::kLong));
      }
      tensors.emplace_back(c10::str(i, ".speech"), etude::pad(speech, 0, batches[i].padded).values);
      tensors.emplace_back(c10::str(i, ".text"), etude::pad(text, pad_id()).values);
    }
    etude::save_pt(dir / "batches.pt", tensors);
    seeds = seeds_of_batches(count());
    std::ofstream(dir / "work.json") << nlohmann::json(*this);
  }

  /// A round's batches, on the host.
  std::vector<etude::SpeechBatch> read_batches(const std::filesystem::path& dir) const {
    const etude::WeightsFile file(dir / "batches.pt");
    const auto padded = [&](std::size_t i, const char* part, std::vector<std::int64_t> sizes) {
      const etude::Padded read{file.read(c10::str(i, part)), torch::tensor(sizes), std::move(sizes)};
      return device == "cpu" ? read : read.pin_memory();
    };
    std::vector<etude::SpeechBatch> all;
    for (std::size_t i = 0; i < batches.size(); ++i) {
      std::vector<std::int64_t> spelt = batches[i].sizes;
      std::ranges::for_each(spelt, [&](std::int64_t& frames) { frames /= frames_per_token; });
      all.push_back({.speech = padded(i, ".speech", batches[i].sizes), .text = padded(i, ".text", spelt)});
    }
    while (std::ssize(all) < count()) {
      all.push_back(all[all.size() - batches.size()]);
    }
    return all;
  }
};

/// An epoch's batches as etude's sampler makes them, from lengths between `shortest` and `longest`.
inline std::vector<BatchLengths> sampled(std::size_t utterances, std::int64_t shortest, std::int64_t longest,
                                         std::int64_t budget, std::int64_t num_shapes = 0) {
  etude::Rng rng(1);
  std::vector<std::int64_t> all(utterances);
  std::ranges::generate(all, [&] { return rng.integer(shortest, longest); });
  const etude::BatchSampler sampler(
      all, {.batch_type = etude::BatchType::length, .batch_size = budget, .num_shapes = num_shapes});
  std::vector<BatchLengths> batches;
  for (const etude::Indices& indices : sampler.batches(0, 0)) {
    batches.push_back({.padded = (sampler.padded_length(indices) + 7) / 8 * 8});
    std::ranges::transform(indices, std::back_inserter(batches.back().sizes), [&](std::size_t i) { return all[i]; });
  }
  return batches;
}

/// The model of examples/asr/conf/an4.yaml, on batches of 1,500 frames with lengths like AN4's.
inline SpeechWork demo_work() {
  std::vector<BatchLengths> batches = sampled(1800, 100, 450, 1500);
  batches.resize(120);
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
          .batches = batches,
          .warm_up = 10};
}

}  // namespace bench
