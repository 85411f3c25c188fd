// Files of release 544e3c4 have a `recipe` that names one of three families. Only this file knows what that implies.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "etude/config/section.hpp"
#include "etude/exported/exported_module.hpp"

namespace etude::detail {

inline nlohmann::json wav2vec2_alignment(Section config) {
  const auto kernels = config.get("conv_kernel", std::vector<std::int16_t>{});
  const auto strides = config.get("conv_stride", std::vector<std::int16_t>{});
  std::int64_t first_frames = 1;
  std::int64_t stride = 1;
  for (std::size_t i = 0; i < std::min(kernels.size(), strides.size()) && stride < 1 << 24; ++i) {
    first_frames += std::max(kernels[i] - 1, 0) * stride;
    stride *= std::max<std::int64_t>(strides[i], 1);
  }
  return {{"first_frames", first_frames}, {"stride", stride}, {"ctc", true}};
}

inline nlohmann::json funasr_alignment(const std::string& model, Section config, bool has_ctc) {
  if (model == "SenseVoiceSmall") {
    return {{"ctc", true}, {"tags", 4}};
  }
  static const std::map<std::string, std::pair<int, int>> layers{
      {"conv2d", {7, 4}}, {"conv2dpad", {1, 4}}, {"conv2d2", {7, 2}}, {"conv2d6", {11, 6}}, {"conv2d8", {15, 8}}};
  Section encoder = config.section("encoder_conf");
  const bool is_null = std::ranges::count(encoder.unread(), "input_layer") > 0 && !encoder.has("input_layer");
  const auto layer = layers.find(encoder.get<std::string>("input_layer", is_null ? "" : "conv2d"));
  const auto [first_frames, stride] = layer != layers.end() && config.has("encoder") ? layer->second : std::pair{1, 1};
  const auto bias = config.get("predictor_bias", config.section("model_conf").get("predictor_bias", 0));
  return {{"first_frames", first_frames},
          {"stride", stride},
          {"ctc", has_ctc},
          {"fires", model == "Paraformer"},
          {"extra_tokens", bias == 1 ? 1 : 0}};
}

inline nlohmann::json described_funasr(const ExportedModuleImpl& module, Section recipe) {
  Section config = recipe.section("config");
  const nlohmann::json stats = module.metadata().value("stats", nlohmann::json());
  const auto normalizes = [](Section options) {
    return options.has("length_normalized_loss") && options.raw("length_normalized_loss") == true;
  };
  nlohmann::json added{
      {"toolkit", "funasr"},
      {"pretrained", config.has("init_param")},
      {"has_decoder", std::find(stats.begin(), stats.end(), "loss_att") != stats.end()},
      // One weight for the whole loss is wrong if the loss has a mean over tokens.
      {"lacks_terms", !module.has_terms() && (normalizes(config) || normalizes(config.section("model_conf")))},
      {"alignment", funasr_alignment(recipe.get("model", std::string()), config, module.has_graph("ctc"))}};
  for (const char* key : {"frontend", "frontend_conf", "tokenizer", "tokenizer_conf"}) {
    added[key] = config.has(key) ? config.raw(key) : nlohmann::json();
  }
  return added;
}

inline nlohmann::json described_whisper(Section recipe) {
  const bool is_adapter = recipe.get("weights_file", std::string()).starts_with("adapter");
  return {{"toolkit", "transformers"},
          {"frontend", "FeatureExtractor"},
          {"tokenizer", "HfTokenizer"},
          {"files", {{"frontend_conf.file", "preprocessor_config.json"}, {"tokenizer_conf.file", "tokenizer.json"}}},
          {"prompt", "whisper"},
          {"ignore_case_and_punctuation", true},
          {"learning_rate", is_adapter ? nlohmann::json() : nlohmann::json(1e-5)}};
}

inline nlohmann::json described_wav2vec2(const ExportedModuleImpl& module, Section recipe) {
  const auto file = module.files().find("preprocessor_config.json");
  const auto extractor = nlohmann::json::parse(file == module.files().end() ? "" : file->second, nullptr, false);
  // Without an attention mask, CTC spans the padding. A group norm takes its statistics over the padding.
  const bool is_masked = extractor.is_object() && extractor.value("return_attention_mask", nlohmann::json()) == true;
  return {{"toolkit", "transformers"},
          {"frontend", "FeatureExtractor"},
          {"tokenizer", "Wav2Vec2CtcTokenizer"},
          {"files",
           {{"frontend_conf.file", "preprocessor_config.json"},
            {"tokenizer_conf.vocab", "vocab.json"},
            {"tokenizer_conf.config", "tokenizer_config.json"}}},
          {"learning_rate", 1e-4},
          {"hears_padding", !is_masked || recipe.section("config").get("feat_extract_norm", std::string()) != "layer"},
          {"validates_alone", true},
          {"unused_parameters", {"wav2vec2.masked_spec_embed"}},  // only the masking reads it, which such a file lacks
          {"alignment", wav2vec2_alignment(recipe.section("config"))}};
}

/// The recipe's keys mean in a description what they meant there. Any other family is a program's own affair.
inline nlohmann::json described_recipe(const ExportedModuleImpl& module) {
  if (!module.metadata().contains("recipe") || !module.metadata().at("recipe").is_object()) {
    return nlohmann::json::object();
  }
  const nlohmann::json& stored = module.metadata().at("recipe");
  const Section recipe = Section({{{"recipe", stored}}, {{"", module.file_name()}}}).section("recipe");
  const nlohmann::json family = stored.value("family", nlohmann::json());
  nlohmann::json description = nlohmann::json::object();
  if (family == "funasr") {
    description = described_funasr(module, recipe);
  } else if (family == "whisper") {
    description = described_whisper(recipe);
  } else if (family == "wav2vec2") {
    description = described_wav2vec2(module, recipe);
  }
  description.update(stored, /*merge_objects=*/true);
  return description;
}

}  // namespace etude::detail
