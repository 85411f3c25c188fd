// `etude-asr decode`
#include <algorithm>
#include <cctype>
#include <iomanip>
#include <iostream>
#include <set>

#include "asr/alphabet.hpp"
#include "asr/commands.hpp"
#include "asr/trained_with.hpp"
#include "etude/checkpoint/pretrained.hpp"
#include "etude/core/world.hpp"
#include "etude/data/manifest.hpp"
#include "etude/data/read_manifest.hpp"
#include "etude/speech/dataset.hpp"

namespace asr {
namespace {

namespace fs = std::filesystem;

/// A recording that is named directly has its path as its key.
std::vector<etude::Utterance> read_inputs(const std::vector<std::string>& inputs) {
  std::vector<etude::Utterance> utterances;
  for (const std::string& input : inputs) {
    std::string extension = fs::path(input).extension().string();
    std::ranges::transform(extension, extension.begin(), [](unsigned char c) { return std::tolower(c); });
    static const std::set<std::string> manifests{".jsonl", ".json", ".gz", ".list", ".scp", ".txt"};
    if (manifests.contains(extension) || fs::is_directory(input)) {
      const etude::Manifest manifest = etude::read_manifest(input, {.require_target = false, .seconds_of = nullptr});
      utterances.insert(utterances.end(), manifest.utterances.begin(), manifest.utterances.end());
    } else {
      utterances.push_back({.key = input, .source = input, .has_target = false});
    }
  }
  std::set<std::string> keys;
  for (etude::Utterance& utterance : utterances) {
    if (!utterance.has_key && keys.contains(utterance.key)) {
      utterance.key = utterance.where();
    }
    if (!keys.insert(utterance.key).second) {
      throw etude::InputError(utterance.where() + ": an earlier input has the key '" + utterance.key +
                              "' too: decode them apart");
    }
  }
  return utterances;
}

fs::path weights_path(const DecodeArguments& arguments) {
  if (!arguments.weights.empty() && fs::exists(arguments.weights)) {
    return arguments.weights;
  }
  return arguments.model_dir / (arguments.weights.empty() ? "model.pt" : arguments.weights);
}

void print_json(const std::vector<etude::Utterance>& utterances, const std::vector<std::string>& hypotheses,
                const etude::ErrorCounts& errors) {
  nlohmann::json by_key = nlohmann::json::object();
  for (std::size_t i = 0; i < utterances.size(); ++i) {
    by_key[utterances[i].key] = hypotheses[i];
  }
  // With no references the rates are not finite, which JSON writes as null.
  std::cout << json_line({{"cer", errors.cer()}, {"wer", errors.wer()}, {"hypotheses", by_key}});
}

void print_text(const std::vector<etude::Utterance>& utterances, const std::vector<std::string>& hypotheses,
                const etude::ErrorCounts& errors, std::size_t show) {
  show = std::min(show, utterances.size());
  for (std::size_t turn = 0; turn < show; ++turn) {
    const std::size_t i = turn * utterances.size() / show;
    std::cout << utterances[i].key << '\n';
    if (utterances[i].has_target) {
      std::cout << "  reference   " << etude::collapse_spaces(utterances[i].target) << '\n';
    }
    std::cout << "  hypothesis  " << hypotheses[i] << '\n';
  }
  if (errors.characters > 0) {
    std::cout << std::fixed << std::setprecision(2) << "CER " << errors.cer() << "% (" << errors.character_errors
              << " of " << errors.characters << ")  WER " << errors.wer() << "% (" << errors.word_errors << " of "
              << errors.words << ")\n";
  }
}

}  // namespace

int decode(const DecodeArguments& arguments) {
  const TrainedWith origin(weights_path(arguments), arguments.model_dir);
  const Architecture architecture = origin.architecture();
  const DataProfile profile = origin.profile();
  const std::vector<etude::Utterance> utterances = read_inputs(arguments.inputs);
  const torch::Device device = etude::World().device();
  CtcModel model(architecture.model, profile.tokens);
  etude::load_pretrained(model, {.path = weights_path(arguments), .strict = true});
  model->to(device);
  model->eval();

  const torch::NoGradGuard no_grad;
  const etude::Fbank fbank(architecture.fbank);
  std::vector<std::string> hypotheses;
  etude::ErrorCounts errors;
  Alphabet alphabet;
  etude::Rng rng(0);
  for (const etude::Utterance& utterance : utterances) {
    const etude::Padded speech = etude::pad({profile.cmvn(etude::compute_features(utterance, fbank, rng))}, 0, 16);
    hypotheses.push_back(model->transcribe(speech.to(device)).front());
    if (utterance.has_target) {
      errors.add(etude::normalize_text(utterance.target).text, etude::normalize_text(hypotheses.back()).text);
      alphabet.add(utterance);
    }
  }
  if (arguments.json) {
    print_json(utterances, hypotheses, errors);
    return 0;
  }
  if (const std::optional<std::string> warning = alphabet.unknown_warning(profile.tokens)) {
    std::cerr << "warning: " << *warning << '\n';
  }
  print_text(utterances, hypotheses, errors, arguments.show);
  return 0;
}

}  // namespace asr
