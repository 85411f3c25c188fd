// Makes an output folder one that FunASR's AutoModel, or Hugging Face's from_pretrained, loads.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "asr/exported/recipe.hpp"
#include "etude/config/yaml.hpp"
#include "etude/formats/weights_file.hpp"

namespace asr {

/// The packed files that `from_pretrained` reads, without secrets. An export cannot choose any other name to write to.
inline Files hugging_face_files(const ExportedModel& model) {
  Files files;
  for (const std::string name :
       {"config.json", "generation_config.json", "adapter_config.json", "processor_config.json",
        "preprocessor_config.json", "tokenizer_config.json", "tokenizer.json", "vocab.json", "merges.txt",
        "normalizer.json", "added_tokens.json", "special_tokens_map.json"}) {
    if (!model.module->files().contains(name)) {
      continue;
    }
    std::string& bytes = files[name] = model.module->files().at(name);
    if (name.ends_with("config.json")) {
      const auto settings = nlohmann::json::parse(bytes, nullptr, /*allow_exceptions=*/false);
      nlohmann::json clean = settings.is_object() ? etude::without_secrets(settings) : nlohmann::json::object();
      // With these, from_pretrained would fetch code and run it.
      for (const char* key : {"attn_implementation", "_attn_implementation", "quantization_config", "auto_map"}) {
        clean.erase(key);
      }
      if (settings.is_object() && clean != settings) {
        bytes = clean.dump(2);
      }
    }
  }
  return files;
}

/// A callback that writes the files beside the weights. On a resume it checks what the trainer cannot see: the
/// settings and the files that change the model's meaning without changing a shape.
class ExportedFolder {
 public:
  static constexpr const char* state_name = "etude-asr-exported";

  /// `notices` are told when the run begins.
  ExportedFolder(const ExportedRecipe& recipe, const ExportedModel& model, std::vector<etude::Notice> notices)
      : dir_(recipe.output_dir),
        is_hugging_face_(model.family != Family::funasr),
        files_(model.family == Family::funasr ? recipe.processor.files() : hugging_face_files(model)),
        idle_keys_(recipe.rest.ignored_keys()),
        notices_(std::move(notices)) {
    nlohmann::json config = recipe.saved_config(model);
    files_["config.yaml"] = etude::to_yaml(config);
    if (model.family == Family::funasr) {
      nlohmann::json names = recipe.processor.file_keys();
      names.update({{"config", "config.yaml"}, {"init_param", "model.pt"}});
      files_["configuration.json"] = nlohmann::json{
          {"framework", "pytorch"},
          {"task", "auto-speech-recognition"},
          {"model", {{"type", "funasr"}}},
          {"file_path_metas", names}}.dump(2);
    } else {
      config["model_conf"] = model.config;
      idle_keys_.insert(idle_keys_.end(), {"model_conf._name_or_path", "model_conf.transformers_version"});
    }
    // A file counts by its content, wherever it is.
    config.update(recipe.processor.file_keys(), /*merge_objects=*/true);
    meaning_ = values_of(config, {"/frontend", "/tokenizer", "/encoder", "/decoder", "/predictor", "/normalize"});
    meaning_["model"] = model.name;
    meaning_["the tokens around a transcript"] = nlohmann::json::array({model.prefix_ids, model.suffix_ids}).dump();
    if (const auto adapter = files_.find("adapter_config.json"); adapter != files_.end()) {
      meaning_.merge(values_of(nlohmann::json::parse(adapter->second, nullptr, /*allow_exceptions=*/false),
                               {"/base_model_name_or_path", "/lora_alpha"}));
    }
    for (const auto& [name, bytes] : recipe.processor.files()) {
      meaning_["the checksum of " + name] = checksum_of(bytes);
    }
    training_ = values_of(config, {"/specaug", "/model_conf", "/ctc_conf", "/optim_conf", "/scheduler",
                                   "/train_conf/use_bf16", "/train_conf/use_fp16", "/dataset_conf/pad_multiple"});
  }

  void on_fit_begin(etude::Run& run) const {
    if (run.world().rank() != 0) {
      return;
    }
    // from_pretrained would mix an earlier run's files with this one's.
    for (const char* name : {"model.safetensors", "config.json", "adapter_model.safetensors", "adapter_config.json"}) {
      if (!run.resumed() && is_hugging_face_ && !files_.contains(name)) {
        keep_copy(dir_ / name, "");
      }
    }
    begin_folder(run, dir_, files_, notices_);
  }

  etude::State save_state() const { return {.values = {{"meaning", meaning_}, {"training", training_}}}; }

  void load_state(const etude::State& state) {
    if (const std::string changed = changes(state.values.at("meaning"), meaning_, idle_keys_); !changed.empty()) {
      throw etude::InputError(
          "cannot resume in " + dir_.string() + ": " + changed +
          ". Undo that, or train into a new folder with ++init_param=" + (dir_ / "model.pt").string());
    }
    if (const std::string changed = changes(state.values.at("training"), training_, idle_keys_); !changed.empty()) {
      notices_.push_back({.kind = etude::NoticeKind::warning, .message = "changed since the checkpoint: " + changed});
    }
  }

 private:
  /// FNV-1a
  static std::string checksum_of(const std::string& bytes) {
    std::uint64_t sum = 0xcbf29ce484222325ULL;
    for (const char byte : bytes) {
      sum = (sum ^ static_cast<unsigned char>(byte)) * 0x100000001b3ULL;
    }
    return std::to_string(sum);
  }

  std::filesystem::path dir_;
  bool is_hugging_face_;
  Files files_;
  Keys idle_keys_;
  std::vector<etude::Notice> notices_;
  etude::Facts meaning_;
  etude::Facts training_;
};

/// Writes a finished run's weights under Hugging Face's names. Those that its own file leaves out are the module's.
inline void write_hf_weights(const ExportedRecipe& recipe, const ExportedModel& model) {
  const std::filesystem::path source = recipe.output_dir / recipe.hf_weights;
  if (!std::filesystem::exists(source)) {
    throw etude::InputError("the run has finished, but has no " + source.string() + " to write " + model.weights_file +
                            " from: run it again with ++hf_weights= and one of its model.pt files");
  }
  const etude::WeightsFile file(source);
  const auto saved = file.shapes();
  etude::NamedTensors tensors;
  for (const auto& [name, tensor] : etude::ModuleView(model.module).state_dict()) {
    if (model.weight_names.empty() || model.weight_names.contains(name)) {
      tensors.emplace_back(model.weight_names.empty() ? name : model.weight_names.at(name),
                           saved.contains(name) ? file.read(name) : tensor.detach().cpu());
    }
  }
  etude::save_safetensors(recipe.output_dir / model.weights_file, tensors);
}

}  // namespace asr
