// The files that make an output folder one that Hugging Face's from_pretrained loads.
#pragma once

#include "asr/exported/recipe.hpp"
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

/// Writes a finished run's weights under Hugging Face's names. Tensors that the run's file lacks are the module's.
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
