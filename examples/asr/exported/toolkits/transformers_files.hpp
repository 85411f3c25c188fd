// The files that make an output folder one that Hugging Face's from_pretrained loads.
#pragma once

#include <set>

#include "asr/exported/model.hpp"
#include "asr/run_folder.hpp"
#include "etude/core/module_view.hpp"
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
      if (!settings.is_object()) {  // Python may read more, such as NaN, so the file could not be vouched for
        throw etude::InputError(
            model.path.string() + " has a " + name +
            " that is not a JSON object: correct that file in the model's folder, and export the model again");
      }
      nlohmann::json clean = etude::without_secrets(settings);
      // With these keys, from_pretrained would fetch code and run it.
      for (const char* key : {"attn_implementation", "_attn_implementation", "quantization_config", "auto_map"}) {
        clean.erase(key);
      }
      if (clean != settings) {
        bytes = clean.dump(2);
      }
    }
  }
  return files;
}

/// A new run sets aside the model that its folder holds, so an adapter there would be left without its base model.
inline void require_apart_from_base(const std::filesystem::path& dir, const Files& files) {
  if (!files.contains("adapter_config.json")) {
    return;
  }
  const nlohmann::json base =
      nlohmann::json::parse(files.at("adapter_config.json")).value("base_model_name_or_path", nlohmann::json());
  std::error_code code;
  if (base.is_string() && std::filesystem::equivalent(base.get<std::string>(), dir, code)) {
    throw etude::InputError("output_dir is " + dir.string() + ", which holds the adapter's base model: train into " +
                            "another folder");
  }
}

/// Makes `generate` use the task of a multilingual Whisper's training prompts, and their language if they all have the
/// same. With several languages, `generate` detects the language.
inline void set_generation_prompt(Files& files, const std::set<etude::TokenIds>& prompts) {
  if (!files.contains("generation_config.json") || prompts.empty() || prompts.begin()->size() != 3) {
    return;
  }
  nlohmann::json settings = nlohmann::json::parse(files.at("generation_config.json"));
  const auto set = [&](const char* key, const char* table, std::int64_t id) {
    const nlohmann::json ids = settings.value(table, nlohmann::json::object());
    for (const auto& item : ids.items()) {
      if (item.value() == id) {
        settings[key] = item.key();
      }
    }
  };
  settings.erase("language");
  if (prompts.size() == 1) {
    set("language", "lang_to_id", prompts.begin()->at(0));
  }
  set("task", "task_to_id", prompts.begin()->at(1));
  if (settings.contains("task")) {
    settings.erase("forced_decoder_ids");
  }
  files["generation_config.json"] = settings.dump(2);
}

/// A command that transcribes a recording with a finished run's folder.
inline std::vector<std::string> hugging_face_command(const std::filesystem::path& dir, const ExportedModel& model) {
  // transformers reads an adapter's generation config from the base model's folder.
  const std::string options = model.is_adapter() && model.module->files().contains("generation_config.json")
                                  ? c10::str(", generation_config=t.GenerationConfig.from_pretrained(", dir, ")")
                                  : "";
  return {"python", "-c",
          c10::str(R"(import transformers as t; print(t.pipeline("automatic-speech-recognition", )", dir,
                   R"x()("AUDIO.wav")x", options, "))")};
}

/// Writes one of a finished run's weights files under Hugging Face's names. Tensors that it lacks are the module's.
inline void write_hf_weights(const std::filesystem::path& source, const std::filesystem::path& dir,
                             const ExportedModel& model) {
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
  etude::save_safetensors(dir / model.weights_file, tensors);
}

}  // namespace asr
