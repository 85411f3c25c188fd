// A speech model from `etude-export`, with what the file records of it.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "asr/exported/limits.hpp"
#include "etude/config/secrets.hpp"
#include "etude/config/section.hpp"
#include "etude/data/speech_batch.hpp"
#include "etude/exported/exported_module.hpp"
#include "etude/speech/model_file.hpp"
#include "etude/speech/text.hpp"
#include "etude/speech/tokenizer.hpp"

namespace asr {

enum class Family : std::uint8_t { funasr, whisper, wav2vec2 };

/// One sequence of a batch, without its padding.
inline etude::Padded row_of(const etude::Padded& batch, std::size_t index) {
  const auto row = static_cast<std::int64_t>(index);
  return {batch.values.narrow(0, row, 1).narrow(1, 0, batch.sizes[index]),
          batch.lengths.narrow(0, row, 1),
          {batch.sizes[index]}};
}

struct ExportedModel {
  explicit ExportedModel(const std::filesystem::path& file) : path(file), module(etude::load_exported(file)) {
    etude::Section metadata({module->metadata(), {{"", path.string()}}});
    if (!metadata.has("recipe")) {
      throw etude::InputError(path.string() +
                              " does not say what features and tokens it takes: write it with `etude-export funasr`, "
                              "`whisper` or `wav2vec2`, or train it from a program of your own with load_exported");
    }
    min_batch = std::max(metadata.get("min_batch", min_batch), metadata.get("min_eval_batch", min_batch));
    metadata.read("stats", stats);
    read_recipe(metadata.section("recipe"));
    read_limits(metadata.section("recipe"));
    for (const auto& [file_name, bytes] : module->files()) {
      // These files are written into the output folder.
      if (file_name.empty() || file_name.starts_with('.') || file_name.find('/') != std::string::npos ||
          file_name.starts_with("model.pt")) {
        throw etude::InputError(path.string() + " has a file that cannot be named '" + file_name +
                                "': export it again");
      }
    }
  }

  /// One of the files that the export has packed.
  etude::ModelFile packed(const std::string& file_name) const {
    if (!module->files().contains(file_name)) {
      throw etude::InputError(path.string() + " has no " + file_name + ": export a model whose folder has one");
    }
    return {path.string() + ", " + file_name, module->files().at(file_name)};
  }

  bool has_stat(const std::string& stat) const { return std::ranges::count(stats, stat) > 0; }
  /// An earlier export has one weight for its whole loss. That is wrong if the loss has a mean over tokens.
  bool lacks_terms() const {
    const auto normalizes = [](const nlohmann::json& options) {
      return options.is_object() && options.value("length_normalized_loss", nlohmann::json()) == true;
    };
    return family == Family::funasr && !module->has_terms() &&
           (normalizes(config) || normalizes(config.value("model_conf", nlohmann::json())));
  }

  /// Whether the run hands on only a LoRA adapter, which Python puts on the base model.
  bool is_adapter() const { return weights_file.starts_with("adapter"); }
  /// Without an attention mask, wav2vec2's CTC spans the padding. A group norm takes its statistics over the padding.
  bool takes_padding_for_sound() const {
    if (family != Family::wav2vec2) {
      return false;
    }
    const nlohmann::json extractor = nlohmann::json::parse(packed("preprocessor_config.json").bytes, nullptr, false);
    return !extractor.is_object() || extractor.value("return_attention_mask", nlohmann::json()) != true ||
           config.value("feat_extract_norm", nlohmann::json()) != "layer";
  }
  bool has_ctc() const { return module->has_graph("ctc"); }
  /// Whether the model has a decoder beside any CTC head. An earlier export has no graphs for that decoder.
  bool has_decoder() const { return has_stat("loss_att") || module->has_graph("decode"); }
  /// Whether validation reports `cer`: the model can be decoded in the way that it is served.
  bool has_error_rates() const { return has_decoder() ? module->has_graph("decode") : has_ctc(); }

  /// Whether the file's weights have been trained. FunASR's are random without an `init_param`.
  bool is_pretrained() const {
    return family != Family::funasr || !config.value("init_param", nlohmann::json()).is_null();
  }

  etude::StepOutput step(const etude::SpeechBatch& batch) const {
    etude::Padded text = batch.text;
    if (const std::int64_t lacking = limits.tokens.low - text.values.size(1); lacking > 0) {
      text.values = torch::constant_pad_nd(text.values, {0, lacking}, pad_id);
    }
    etude::StepOutput output = module.ptr()->step(inputs_of({batch.speech, text}));
    if (const std::int64_t copies = copies_of(batch.speech); copies > 1) {
      output.weight = output.weight.is_tensor() ? etude::Number(output.weight.tensor() / copies)
                                                : output.weight.value() / static_cast<double>(copies);
      for (auto& [term_name, term] : output.terms) {
        term.weight.reset();  // the trainer has weighed the utterance once
      }
    }
    return output;
  }

  /// wav2vec2 takes padding for sound, so each utterance is validated alone.
  etude::StepOutput validation_step(const etude::SpeechBatch& batch) const {
    if (family != Family::wav2vec2) {
      return step(batch);
    }
    std::vector<torch::Tensor> losses;
    losses.reserve(batch.size());
    for (std::size_t i = 0; i < batch.speech.sizes.size(); ++i) {
      losses.push_back(step({.speech = row_of(batch.speech, i), .text = row_of(batch.text, i)}).loss);
    }
    return {.loss = torch::stack(losses).mean(), .weight = batch.size()};
  }

  std::filesystem::path path;
  etude::ExportedModule module;
  Family family = Family::funasr;
  /// The Python class.
  std::string name;
  /// FunASR's config, or Hugging Face's config.json, without secrets.
  nlohmann::json config = nlohmann::json::object();
  /// The dotted keys that the export has left out of that config, since FunASR reads none of them.
  std::vector<std::string> unread_keys;
  /// The folder of the pretrained FunASR model, if the export was made from such a model.
  std::filesystem::path folder;
  std::vector<std::string> stats;
  std::int64_t min_batch = 2;
  std::int64_t vocab_size = 0;
  std::int64_t input_size = 0;
  std::int64_t pad_id = -1;
  InputLimits limits;
  /// FunASR's `sos` and `eos`, where the export has moved them with their tokens.
  std::map<std::string, std::int64_t> moved_ids;
  /// What goes around a transcript's tokens.
  etude::TokenIds prefix_ids;
  etude::TokenIds suffix_ids;
  /// The packed file for each dotted key of FunASR's config.
  std::map<std::string, std::string> packed_names;
  /// The file that Python loads, and each tensor's name there. With no names, each tensor keeps its own name.
  std::string weights_file = "model.pt";
  std::map<std::string, std::string> weight_names;

 private:
  template <class Value>
  static std::map<std::string, Value> map_of(etude::Section section) {
    std::map<std::string, Value> values;
    for (const std::string& key : section.unread()) {
      values[key] = section.require<Value>(key);
    }
    return values;
  }

  void read_limits(etude::Section recipe) {
    limits.frames = module->input_range(/*input=*/0, /*dim=*/1, {"model", "eval", "ctc"});
    limits.tokens = module->input_range(/*input=*/2, /*dim=*/1);
    if (recipe.has("alignment")) {
      limits.alignment = Alignment::read(recipe.section("alignment"));
    } else if (family == Family::wav2vec2) {
      limits.alignment = Alignment::of_wav2vec2(recipe.section("config"));
    } else if (family == Family::funasr) {
      limits.alignment = Alignment::of_funasr(name, recipe.section("config"), has_ctc());
    }
  }

  void read_recipe(etude::Section recipe) {
    recipe.require<std::string>("family");
    recipe.choose("family", family,
                  {{"funasr", Family::funasr}, {"whisper", Family::whisper}, {"wav2vec2", Family::wav2vec2}});
    name = recipe.require<std::string>("model");
    if (!recipe.section("config").unread().empty()) {
      config = etude::without_secrets(recipe.raw("config"));
    }
    vocab_size = recipe.require<std::int64_t>("vocab_size");
    input_size = recipe.require<std::int64_t>("input_size");
    folder = recipe.get("folder", std::string());
    recipe.read("unread_keys", unread_keys);
    recipe.read("pad_id", pad_id);
    recipe.read("prefix_ids", prefix_ids);
    recipe.read("suffix_ids", suffix_ids);
    packed_names = map_of<std::string>(recipe.section("files"));
    weight_names = map_of<std::string>(recipe.section("weight_names"));
    moved_ids = map_of<std::int64_t>(recipe.section("moved_ids"));
    recipe.choose<std::string>("weights_file", weights_file,
                               {{"model.pt", "model.pt"},
                                {"model.safetensors", "model.safetensors"},
                                {"adapter_model.safetensors", "adapter_model.safetensors"}});
  }

  /// A graph that has not been checked on one utterance gets that utterance twice, which leaves every mean as it is.
  std::int64_t copies_of(const etude::Padded& speech) const {
    return speech.sizes.size() == 1 && min_batch > 1 ? 2 : 1;
  }

  std::vector<torch::Tensor> inputs_of(std::initializer_list<etude::Padded> parts) const {
    std::vector<torch::Tensor> inputs;
    for (const etude::Padded& part : parts) {
      const std::int64_t copies = copies_of(part);
      inputs.push_back(copies > 1 ? torch::cat({part.values, part.values}) : part.values.contiguous());
      inputs.push_back(part.lengths.repeat({copies}));  // always a copy, since a model may add to it in place
    }
    return inputs;
  }
};

}  // namespace asr
