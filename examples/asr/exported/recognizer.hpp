// Decodes with an exported model.
#pragma once

#include <filesystem>
#include <optional>

#include "asr/exported/load_into.hpp"
#include "asr/exported/own_export.hpp"
#include "asr/exported/targets.hpp"
#include "asr/exported/toolkits.hpp"
#include "asr/recognizer.hpp"
#include "etude/config/yaml.hpp"
#include "etude/core/world.hpp"
#include "etude/speech/recognizer.hpp"

namespace asr {

/// The config of the weights, if they are an exported model's. Weights that were set aside have a numbered config, and
/// the files that it names. Other weights have the folder's own copies of those files.
inline std::optional<etude::Config> exported_config(const DecodeArguments& arguments,
                                                    const std::filesystem::path& weights) {
  const std::filesystem::path path = arguments.model_dir / ("config.yaml" + number_of(arguments.model_dir, weights));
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

/// The one language that a Whisper was trained on, if its export names none; otherwise empty.
inline std::string trained_language(const ExportedModel& model, const etude::Tokenizer& tokenizer,
                                    const std::filesystem::path& dir) {
  const std::filesystem::path file = dir / "generation_config.json";
  if (!model.has_whisper_prompt || etude::WhisperPrompt(model.module, tokenizer).has_language() || dir.empty() ||
      !std::filesystem::exists(file)) {
    return "";
  }
  return etude::Section(etude::load_json(file)).get("language", std::string());
}

/// `weights` are a run's, or empty for the export's own.
inline Recognizer exported_recognizer(const DecodeArguments& arguments, const ExportedModel& model,
                                      const etude::Config& given, const std::filesystem::path& weights = {}) {
  require_no_lm(arguments.search, "an exported one");
  etude::Section config(given);
  config.tolerate_unknown();
  const std::string export_again = model.path.string() +
                                   " was exported without the graphs of its decoder: export the same " +
                                   "model again with etude-export, and name that file with --exported-model";
  if (!etude::can_decode(model.module) && !model.has_decoder && !model.has_whisper_prompt) {
    throw etude::InputError(model.path.string() + " does not say how it is decoded: export the model again with " +
                            "`ctc` or `decoder` in its description, and name that file with --exported-model");
  }
  if (!etude::can_decode(model.module) || (!model.has_error_rates() && arguments.beam_size)) {
    throw etude::InputError(export_again);
  }
  const std::unique_ptr<Toolkit> toolkit = toolkit_of(model);
  const RunProcessor processor = toolkit->processor(config);
  const std::filesystem::path& dir = arguments.model_dir;
  if (const std::string changed =
          weights.empty() ? "" : toolkit->changed_processor(processor, dir, number_of(dir, weights));
      !changed.empty()) {
    throw etude::InputError(model.path.string() + " has other features or tokens than the run in " + dir.string() +
                            " was trained with: " + changed + ". Name the run's own export with --exported-model");
  }
  etude::RecognizerOptions options{.decoding = {.beam_size = arguments.beam_size, .ctc_weight = arguments.ctc_weight},
                                   .language = arguments.language.empty()
                                                   ? trained_language(model, processor.tokenizer(), arguments.model_dir)
                                                   : arguments.language,
                                   .window_seconds = arguments.window_seconds,
                                   .ignore_case_and_punctuation = arguments.ignore_case_and_punctuation};
  if (!options.ignore_case_and_punctuation) {
    config.read(kIgnoreCaseKey, options.ignore_case_and_punctuation);
  }
  const etude::Recognizer recognizer(model.module, processor.parts, options);
  model.module.ptr()->to(etude::World().device());

  const auto transcribe = [recognizer](std::span<const etude::Utterance> utterances,
                                       const etude::TranscriptCallback& on_transcript) {
    recognizer.transcribe(utterances, on_transcript);
  };
  const auto normalize = [recognizer](const std::string& text) { return recognizer.normalize(text); };
  const auto unknown_in = [tokenizer = processor.parts.tokenizer()](const std::vector<etude::Utterance>& utterances) {
    UnknownTokens found;
    for (const etude::Utterance& utterance : utterances) {
      if (utterance.has_target) {
        count_unknown(utterance, *tokenizer, found);
      }
    }
    return found;
  };
  return {transcribe, normalize, recognizer.ignores_case_and_punctuation(), unknown_in};
}

/// With a run's config and weights.
inline Recognizer recognizer_of_run(const DecodeArguments& arguments, const etude::Config& config,
                                    const std::filesystem::path& weights) {
  const auto path = etude::Section(config).require<std::filesystem::path>("exported_model");
  if (!std::filesystem::exists(path)) {
    throw etude::InputError("there is no " + path.string() +
                            ", which decoding needs: name the run's file with --exported-model");
  }
  const ExportedModel model(path);
  if (!model.base_tensors.empty()) {  // which come from the export, and not from the run's files
    require_own_export(model, config, arguments.model_dir, weights);
  }
  Recognizer recognizer = exported_recognizer(arguments, model, config, weights);
  load_into(model, {.path = weights, .strict = true});
  return recognizer;
}

/// With the export's own config and weights.
inline Recognizer recognizer_of_export(const DecodeArguments& arguments) {
  const ExportedModel model(arguments.exported_model);
  if (!model.is_pretrained) {
    throw etude::InputError(model.path.string() +
                            " has random weights: name a run that has trained it with --model-dir");
  }
  return exported_recognizer(arguments, model, toolkit_of(model)->own_config());
}

}  // namespace asr
