// A speech model from `etude-export`, with what the file records of it.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "etude/config/secrets.hpp"
#include "etude/config/section.hpp"
#include "etude/data/speech_batch.hpp"
#include "etude/exported/exported_module.hpp"
#include "etude/speech/model_file.hpp"
#include "etude/speech/text.hpp"
#include "etude/speech/tokenizer.hpp"

namespace asr {

enum class Family : std::uint8_t { funasr, whisper, wav2vec2 };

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

  bool has_ctc() const { return module->has_graph("ctc"); }

  etude::StepOutput step(const etude::SpeechBatch& batch) const {
    etude::StepOutput output = module.ptr()->step(inputs_of({batch.speech, batch.text}));
    if (const std::int64_t copies = copies_of(batch.speech); copies > 1) {
      output.weight = output.weight.is_tensor() ? etude::Number(output.weight.tensor() / copies)
                                                : output.weight.value() / static_cast<double>(copies);
      for (auto& [term_name, term] : output.terms) {
        term.weight.reset();  // the trainer has weighed the utterance once
      }
    }
    return output;
  }

  /// With a CTC head, the step adds the error rates of greedy decoding. A model that also has a decoder would do better
  /// with the decoder, so its rates have other names.
  etude::StepOutput validation_step(const etude::SpeechBatch& batch, const etude::Tokenizer& tokenizer) const {
    etude::StepOutput output = step(batch);
    if (!has_ctc()) {
      return output;
    }
    const std::vector<std::string> hypotheses = transcribe(batch.speech, tokenizer);
    const torch::Tensor references = batch.text.values.cpu();
    etude::ErrorCounts errors;
    for (std::int64_t i = 0; i < batch.size(); ++i) {
      errors.add(without_tags(tokenizer.decode(row(references, i, batch.text.sizes[i]))), hypotheses[i]);
    }
    const std::string suffix = has_stat("loss_att") ? "_ctc" : "";
    output.stats["cer" + suffix] = etude::Ratio{100 * errors.character_errors, errors.characters};
    output.stats["wer" + suffix] = etude::Ratio{100 * errors.word_errors, errors.words};
    return output;
  }

  /// The likeliest token of each frame, as text.
  std::vector<std::string> transcribe(const etude::Padded& speech, const etude::Tokenizer& tokenizer) const {
    const std::vector<torch::Tensor> outputs = module.ptr()->run("ctc", inputs_of({speech}));
    const torch::Tensor paths = outputs.at(0).argmax(-1).cpu();
    const torch::Tensor frames = outputs.at(1).clamp(0, paths.size(1)).cpu();
    std::vector<std::string> texts;
    texts.reserve(speech.sizes.size());
    for (std::int64_t i = 0; i < std::ssize(speech.sizes); ++i) {
      etude::TokenIds path(frames[i].item<std::int64_t>());
      // An output layer may be wider than its tokenizer.
      std::ranges::transform(row(paths, i, std::ssize(path)), path.begin(),
                             [&](std::int64_t id) { return id < tokenizer.size() ? id : blank_id; });
      texts.push_back(without_tags(tokenizer.decode_ctc(path, blank_id)));
    }
    return texts;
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
  std::int64_t blank_id = 0;
  std::int64_t pad_id = -1;
  /// What goes around a transcript's tokens.
  etude::TokenIds prefix_ids;
  etude::TokenIds suffix_ids;
  /// The packed file for each dotted key of FunASR's config.
  std::map<std::string, std::string> packed_names;
  /// The file that Python loads, and each tensor's name there. With no names, each tensor keeps its own name.
  std::string weights_file = "model.pt";
  std::map<std::string, std::string> weight_names;

 private:
  void read_recipe(etude::Section recipe) {
    const auto names_at = [&](const std::string& key) {
      etude::Section section = recipe.section(key);
      std::map<std::string, std::string> names;
      for (const std::string& each : section.unread()) {
        names[each] = section.require<std::string>(each);
      }
      return names;
    };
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
    recipe.read("blank_id", blank_id);
    recipe.read("pad_id", pad_id);
    recipe.read("prefix_ids", prefix_ids);
    recipe.read("suffix_ids", suffix_ids);
    packed_names = names_at("files");
    weight_names = names_at("weight_names");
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
      inputs.push_back(copies > 1 ? torch::cat({part.values, part.values}) : part.values);
      inputs.push_back(part.lengths.repeat({copies}));  // always a copy, since a model may add to it in place
    }
    return inputs;
  }

  static std::span<const std::int64_t> row(const torch::Tensor& ids, std::int64_t index, std::int64_t length) {
    return {ids[index].data_ptr<std::int64_t>(), static_cast<std::size_t>(length)};
  }

  /// SenseVoice's tags, such as "<|en|>", are no part of a transcript.
  static std::string without_tags(std::string text) {
    for (std::size_t start = text.find("<|"); start != std::string::npos; start = text.find("<|", start)) {
      const std::size_t end = text.find("|>", start + 2);
      if (end == std::string::npos) {
        break;
      }
      text.erase(start, end + 2 - start);
    }
    return etude::collapse_spaces(text);
  }
};

}  // namespace asr
