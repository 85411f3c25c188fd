// etude-finetune: fine-tunes a CTC model that exists only as TorchScript, such as export.py writes.
#include <torch/script.h>

#include <CLI/CLI.hpp>
#include <etude/etude.hpp>

#include "etude/speech/alphabet_tokenizer.hpp"
#include "etude/speech/audio.hpp"
#include "etude/speech/text.hpp"

namespace finetune {
namespace {

struct Arguments {
  std::string model;
  std::string train;
  std::string test;
  std::filesystem::path out;
  std::vector<std::string> freeze{"wav2vec2.feature_*", "wav2vec2.encoder.pos_conv_embed",
                                  "wav2vec2.encoder.layer_norm"};
  int frozen_layers = 8;
  std::int64_t updates = 60;
  double lr = 2e-4;
  int nproc = 1;
  bool fsdp = false;
};

/// About 8 s of audio in a batch, with each recording at mean 0 and variance 1.
etude::Loader<etude::SpeechBatch> loader_of(const std::string& path, const etude::AlphabetTokenizer& tokens,
                                            bool training) {
  const auto manifest = std::make_shared<etude::Manifest>(etude::read_manifest(path));
  const auto make = [manifest, &tokens](const etude::Indices& indices, etude::Rng& /*rng*/) {
    std::vector<std::string> keys;
    std::vector<torch::Tensor> speech;
    std::vector<torch::Tensor> text;
    for (const std::size_t index : indices) {
      const torch::Tensor samples = torch::tensor(etude::read_audio((*manifest)[index], 16000));
      keys.push_back((*manifest)[index].key);
      speech.push_back((samples - samples.mean()) / (samples.var(/*unbiased=*/false) + 1e-7).sqrt());
      text.push_back(torch::tensor(tokens.encode((*manifest)[index].target), torch::kLong));
    }
    return etude::SpeechBatch{keys, etude::pad(speech), etude::pad(text)};
  };
  // The model takes no mask, so scoring is on single recordings, which have no padding.
  const etude::SamplerOptions options{.batch_type = etude::BatchType::length,
                                      .batch_size = training ? 800 : 1,
                                      .shuffle = training,
                                      .keep_oversized = true};
  return {etude::BatchSampler(*manifest, options), make};
}

etude::StepOutput ctc_step(torch::jit::Module& model, const etude::SpeechBatch& batch) {
  const torch::Tensor scores = model.forward({batch.speech.values}).toTensor().log_softmax(-1);
  std::vector<std::int64_t> frames = batch.speech.sizes;
  std::ranges::for_each(frames,
                        [&](std::int64_t& size) { size = size * scores.size(1) / batch.speech.values.size(1); });
  const torch::Tensor loss = torch::ctc_loss(scores.transpose(0, 1), batch.text.values, frames, batch.text.sizes,
                                             etude::AlphabetTokenizer::kBlank, at::Reduction::Sum);
  return {.loss = loss / batch.size(), .weight = batch.size()};
}

etude::StepOutput score(torch::jit::Module& model, const etude::SpeechBatch& batch,
                        const etude::AlphabetTokenizer& tokens) {
  const auto ids = [](const torch::Tensor& row) { return std::span(row.data_ptr<std::int64_t>(), row.numel()); };
  const torch::Tensor path = model.forward({batch.speech.values}).toTensor().argmax(-1).cpu();
  const torch::Tensor text = batch.text.values.cpu();
  etude::ErrorCounts errors;
  errors.add(tokens.decode(ids(text)), tokens.decode_ctc(ids(path)));
  return {.stats = {{"wer", etude::Ratio{100 * errors.word_errors, errors.words}}}};
}

void fine_tune(Arguments given) {
  const etude::World world = etude::World::from_env();
  const torch::jit::GraphOptimizerEnabledGuard plain(false);  // it would specialise anew for each length
  torch::jit::ExtraFilesMap files{{"tokens.txt", ""}};
  torch::jit::Module model = torch::jit::load(given.model, torch::kCPU, files);
  if (files["tokens.txt"].empty()) {
    throw etude::InputError(given.model + " has no tokens.txt inside: make it with export.py");
  }
  std::vector<std::string> symbols;
  std::istringstream lines(files["tokens.txt"]);
  for (std::string line; std::getline(lines, line);) {
    symbols.push_back(line);
  }
  const etude::AlphabetTokenizer tokens(symbols);
  for (int layer = 0; layer < given.frozen_layers; ++layer) {
    given.freeze.push_back("wav2vec2.encoder.layers." + std::to_string(layer));
  }
  etude::freeze(model, {.freeze_param = given.freeze});

  const auto scoring = [&](torch::jit::Module& module, const etude::SpeechBatch& batch) {
    return score(module, batch, tokens);
  };
  etude::Trainer trainer{etude::with_loss(model, ctc_step, scoring),
                         etude::AdamW{{.lr = given.lr}},
                         etude::LinearLr{{.warmup_steps = given.updates / 6, .total_steps = given.updates + 1}},
                         given.fsdp ? etude::AnyParallelPolicy(etude::FsdpPolicy{world}) : etude::DdpPolicy{world},
                         etude::CheckpointPolicy{{.dir = given.out}},
                         etude::ConsoleReporter{}};
  const auto test = [&] {
    if (!given.test.empty()) {
      trainer.validate(loader_of(given.test, tokens, false));
    }
  };
  test();
  trainer.fit(loader_of(given.train, tokens, true), {.grad_clip = 1, .max_update = given.updates, .log_interval = 10});
  test();
  if (world.rank() == 0) {
    model.to(torch::kCPU);
    model.save(given.out / "script.pt", files);
  }
}

int run(int argc, char** argv) {
  Arguments given;
  CLI::App app("Fine-tunes a TorchScript CTC model.", "etude-finetune");
  app.option_defaults()->always_capture_default();
  app.add_option("MODEL", given.model, "What export.py has written")->required()->check(CLI::ExistingFile);
  app.add_option("TRAIN", given.train, "A manifest")->required();
  app.add_option("OUT_DIR", given.out, "For script.pt, model.pt and the checkpoints")->required();
  app.add_option("--test", given.test, "A manifest to score before and after");
  app.add_option("--freeze", given.freeze, "Modules to leave as they are");
  app.add_option("--frozen-layers", given.frozen_layers, "And this many of wav2vec2's lowest layers")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--updates", given.updates, "How long to train")->check(CLI::PositiveNumber);
  app.add_option("--lr", given.lr, "The highest learning rate");
  app.add_option("--nproc", given.nproc, "Ranks on this machine")->check(CLI::PositiveNumber);
  app.add_flag("--fsdp", given.fsdp, "Shard the model over them");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (given.nproc > 1 && !etude::is_launched()) {
    return etude::launch({.nproc = given.nproc, .command = etude::own_command(argc, argv)}).status;
  }
  fine_tune(given);
  return 0;
}

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) {
  try {
    return finetune::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "etude-finetune: " + etude::message_of(error) + "\n";
    return dynamic_cast<const etude::InputError*>(&error) != nullptr ? 2 : 1;
  }
}
