// Decodes with an exported model.
#pragma once

#include <filesystem>
#include <iostream>
#include <optional>

#include "asr/exported/targets.hpp"
#include "asr/exported/transcriber.hpp"
#include "asr/recognizer.hpp"
#include "etude/config/yaml.hpp"
#include "etude/core/world.hpp"
#include "etude/report/printable.hpp"
#include "etude/speech/dataset.hpp"

namespace asr {

/// The config of the weights, if they are an exported model's. Weights that were set aside have a numbered config, and
/// the files that it names. Other weights have the folder's own copies of those files.
inline std::optional<etude::Config> exported_config(const DecodeArguments& arguments,
                                                    const std::filesystem::path& weights) {
  const std::filesystem::path numbered = arguments.model_dir / ("config.yaml" + weights.extension().string());
  const std::filesystem::path path = std::filesystem::exists(numbered) ? numbered : arguments.model_dir / "config.yaml";
  etude::Config config = std::filesystem::exists(path) ? etude::load_yaml(path) : etude::Config{};
  if (!arguments.exported_model.empty()) {
    config.values["exported_model"] = arguments.exported_model.string();
  }
  if (!etude::Section(config).has("exported_model")) {
    return std::nullopt;
  }
  if (const std::filesystem::path list = arguments.model_dir / "configuration.json";
      std::filesystem::exists(list) && path.extension() == ".yaml") {
    etude::Section names = etude::Section(etude::load_yaml(list)).section("file_path_metas");
    for (const char* part : {"frontend_conf", "tokenizer_conf"}) {
      etude::Section section = names.section(part);
      for (const std::string& key : section.unread()) {
        config.values[part][key] = (arguments.model_dir / section.require<std::string>(key)).string();
      }
    }
  }
  return config;
}

inline Recognizer exported_recognizer(const DecodeArguments& arguments, const etude::Config& given,
                                      const std::filesystem::path& weights) {
  require_greedy(arguments.search, "an exported one");
  etude::Section config(given);
  config.tolerate_unknown();
  const auto path = config.require<std::filesystem::path>("exported_model");
  if (!std::filesystem::exists(path)) {
    throw etude::InputError("there is no " + path.string() +
                            ", which decoding needs: name the run's file with --exported-model");
  }
  ExportedModel model(path);
  if (!model.has_ctc()) {
    throw etude::InputError("this " + model.name + " has no CTC head, which etude-asr decodes with: load " +
                            arguments.model_dir.string() + " in Python, with " +
                            (model.family == Family::funasr ? "FunASR's AutoModel" : "from_pretrained"));
  }
  const Processor processor(config, model);
  const torch::Device device = etude::World().device();
  etude::load_pretrained(model.module, {.path = weights, .strict = true});
  model.module->to(device);
  model.module->eval();

  const auto transcribe = [model, processor, device, quiet = arguments.json](const etude::Utterance& utterance) {
    etude::Rng rng(0);
    const Transcriber transcriber(model, processor);
    const etude::Padded speech = etude::pad({etude::compute_features(utterance, *processor.frontend(), rng)});
    const bool is_short = speech.sizes[0] < model.limits.fewest_frames();
    if (!quiet && (is_short || speech.sizes[0] > transcriber.longest_piece())) {
      std::cerr << "warning: " << etude::printable(utterance.key)
                << (is_short ? " is shorter than the model takes, so its hypothesis is empty\n"
                             : " is long, and is decoded in pieces\n");
    }
    try {
      return transcriber(speech.to(device)).front();
    } catch (const etude::InputError& error) {
      throw etude::InputError(utterance.where() + ": " + error.what());
    }
  };
  const auto normalize = [model, processor](const std::string& text) {
    return Transcriber(model, processor).normalize(text);
  };
  const auto unknown_in = [processor](const std::vector<etude::Utterance>& utterances) {
    UnknownTokens found;
    for (const etude::Utterance& utterance : utterances) {
      if (utterance.has_target) {
        count_unknown(utterance, processor.tokenizer(), found);
      }
    }
    return found;
  };
  return {transcribe, normalize, unknown_in};
}

}  // namespace asr
