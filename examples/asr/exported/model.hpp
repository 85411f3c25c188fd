// A speech model from `etude-export`, with what its description says.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "asr/exported/limits.hpp"
#include "etude/config/secrets.hpp"
#include "etude/config/section.hpp"
#include "etude/data/speech_batch.hpp"
#include "etude/exported/exported_module.hpp"
#include "etude/speech/description.hpp"
#include "etude/speech/model_file.hpp"
#include "etude/speech/text.hpp"
#include "etude/speech/tokenizer.hpp"

namespace asr {

/// One sequence of a batch, without its padding.
inline etude::Padded row_of(const etude::Padded& batch, std::size_t index) {
  const auto row = static_cast<std::int64_t>(index);
  return {batch.values.narrow(0, row, 1).narrow(1, 0, batch.sizes[index]),
          batch.lengths.narrow(0, row, 1),
          {batch.sizes[index]}};
}

struct ExportedModel {
  explicit ExportedModel(const std::filesystem::path& file) : path(file), module(etude::load_exported(file)) {
    etude::Section description = etude::description_of(module);
    if (!description.has("frontend") && !description.has("toolkit")) {
      throw etude::InputError(path.string() +
                              " does not say what features and tokens it takes: pass a `description` to "
                              "etude_export.export, or train it from a program of your own with load_exported");
    }
    etude::Section metadata({module->metadata(), {{"", path.string()}}});
    min_batch = std::max(metadata.get("min_batch", min_batch), metadata.get("min_eval_batch", min_batch));
    metadata.read("stats", stats);
    read_inputs(description);
    read_training(description);
    read_toolkit(description);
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
  /// Whether the run hands on only a LoRA adapter, which Python puts on the base model.
  bool is_adapter() const { return weights_file.starts_with("adapter"); }
  bool has_ctc() const { return module->has_graph("ctc"); }
  /// Whether validation reports `cer`: the model can be decoded in the way that it is served.
  bool has_error_rates() const { return has_decoder ? module->has_graph("decode") : has_ctc(); }

  /// The batch with at least as many columns of text as the model takes.
  etude::SpeechBatch widened(etude::SpeechBatch batch) const {
    if (const std::int64_t lacking = limits.tokens.low - batch.text.values.size(1); lacking > 0) {
      batch.text.values = torch::constant_pad_nd(batch.text.values, {0, lacking}, pad_id);
    }
    return batch;
  }

  etude::StepOutput step(const etude::SpeechBatch& batch) const {
    etude::StepOutput output = module.ptr()->step(inputs_of(widened(batch)));
    if (const std::int64_t copies = copies_of(batch.speech); copies > 1) {
      output.weight = output.weight.is_tensor() ? etude::Number(output.weight.tensor() / copies)
                                                : output.weight.value() / static_cast<double>(copies);
      for (auto& [term_name, term] : output.terms) {
        term.weight.reset();  // the trainer has weighed the utterance once
      }
    }
    return output;
  }

  etude::StepOutput validation_step(const etude::SpeechBatch& batch) const {
    if (!validates_alone_) {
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
  /// The Python class.
  std::string name;
  std::vector<std::string> stats;
  std::int64_t min_batch = 2;
  std::int64_t vocab_size = 0;
  std::int64_t input_size = 0;
  std::int64_t pad_id = -1;
  /// CTC's blank, which no transcript may have. A toolkit's models have their own rules, so they have none here.
  std::optional<std::int64_t> refused_id;
  InputLimits limits;
  /// What goes around a transcript's tokens.
  etude::TokenIds prefix_ids;
  etude::TokenIds suffix_ids;
  /// Whether each utterance's language comes first, as Whisper has it.
  bool has_whisper_prompt = false;
  /// Whether the model has a decoder beside any CTC head. The file may lack the graphs for that decoder.
  bool has_decoder = false;
  bool ignores_case_and_punctuation = false;

  /// Whether the file's weights have been trained.
  bool is_pretrained = true;
  /// Adam's rate for a config that gives none.
  std::optional<double> learning_rate;
  /// Whether more padding changes the loss.
  bool hears_padding = false;
  /// An earlier export has one weight for its whole loss. That is wrong if the loss has a mean over tokens.
  bool lacks_terms = false;
  /// An earlier export has not frozen these parameters, although its graphs do not read them.
  std::vector<std::string> unused_parameters;

  /// The toolkit's config of the model, without secrets.
  nlohmann::json config = nlohmann::json::object();
  /// The dotted keys that the export has left out of that config, since FunASR reads none of them.
  std::vector<std::string> unread_keys;
  /// The folder of the pretrained FunASR model, if the export was made from such a model.
  std::filesystem::path folder;
  /// FunASR's `sos` and `eos`, where the export has moved them with their tokens.
  std::map<std::string, std::int64_t> moved_ids;
  /// The file that Python loads, and each tensor's name there. With no names, each tensor keeps its own name.
  std::string weights_file = "model.pt";
  std::map<std::string, std::string> weight_names;
  /// The frozen tensors that the toolkit loads from elsewhere, and that a run's files of weights leave out.
  std::vector<std::string> base_tensors;

 private:
  template <class Value>
  static std::map<std::string, Value> map_of(etude::Section section) {
    std::map<std::string, Value> values;
    for (const std::string& key : section.unread()) {
      values[key] = section.require<Value>(key);
    }
    return values;
  }

  void read_inputs(etude::Section& description) {
    name = description.require<std::string>("model");
    vocab_size = description.require<std::int64_t>("vocab_size");
    input_size = description.require<std::int64_t>("input_size");
    description.read("pad_id", pad_id);
    if (has_ctc() && !description.has("toolkit")) {
      description.read("blank_id", refused_id);
    }
    description.read("prefix_ids", prefix_ids);
    description.read("suffix_ids", suffix_ids);
    description.choose("prompt", has_whisper_prompt, {{"whisper", true}});
    limits = {.frames = module->input_range(/*input=*/0, /*dim=*/1, {"model", "eval", "ctc"}),
              .tokens = module->input_range(/*input=*/2, /*dim=*/1),
              .alignment = Alignment::read(description.section("alignment"))};
    for (etude::Section& inputs : description.sections("inputs")) {
      const auto per_utterance = inputs.get("per_utterance", std::vector<std::string>{});
      for (const std::string& input : inputs.require<std::vector<std::string>>("names")) {
        is_per_utterance_.push_back(std::ranges::count(per_utterance, input) > 0);
      }
    }
  }

  void read_training(etude::Section& description) {
    has_decoder = description.get("has_decoder", false) || module->has_graph("decode");
    description.read("ignore_case_and_punctuation", ignores_case_and_punctuation);
    description.read("pretrained", is_pretrained);
    description.read("learning_rate", learning_rate);
    description.read("hears_padding", hears_padding);
    description.read("validates_alone", validates_alone_);
    description.read("lacks_terms", lacks_terms);
    description.read("unused_parameters", unused_parameters);
  }

  void read_toolkit(etude::Section& description) {
    if (!description.section("config").unread().empty()) {
      config = etude::without_secrets(description.raw("config"));
    }
    folder = description.get("folder", std::string());
    description.read("unread_keys", unread_keys);
    description.read("base_tensors", base_tensors);
    weight_names = map_of<std::string>(description.section("weight_names"));
    moved_ids = map_of<std::int64_t>(description.section("moved_ids"));
    description.choose<std::string>("weights_file", weights_file,
                                    {{"model.pt", "model.pt"},
                                     {"model.safetensors", "model.safetensors"},
                                     {"adapter_model.safetensors", "adapter_model.safetensors"}});
  }

  /// A graph that has not been checked on one utterance gets that utterance twice, which leaves every mean as it is.
  std::int64_t copies_of(const etude::Padded& speech) const {
    return speech.sizes.size() == 1 && min_batch > 1 ? 2 : 1;
  }

  std::vector<torch::Tensor> inputs_of(const etude::SpeechBatch& batch) const {
    const std::int64_t copies = copies_of(batch.speech);
    const auto rows = [&](const torch::Tensor& one) { return copies > 1 ? torch::cat({one, one}) : one.contiguous(); };
    // The lengths are always copied, since a model may add to them in place.
    std::vector<torch::Tensor> inputs{rows(batch.speech.values), batch.speech.lengths.repeat({copies}),
                                      rows(batch.text.values), batch.text.lengths.repeat({copies})};
    for (std::size_t i = 0; i < batch.inputs.size(); ++i) {
      inputs.push_back(i < is_per_utterance_.size() && is_per_utterance_[i] ? rows(batch.inputs[i]) : batch.inputs[i]);
    }
    return inputs;
  }

  bool validates_alone_ = false;
  /// For each of a batch's further inputs, whether its first dimension is the batch.
  std::vector<bool> is_per_utterance_;
};

}  // namespace asr
