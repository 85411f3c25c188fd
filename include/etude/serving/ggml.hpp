// Writes Whisper for whisper.cpp. It needs utf8proc, as HfTokenizer does.
#pragma once

#include <filesystem>
#include <string>

#include "etude/formats/detail/output_files.hpp"
#include "etude/serving/conversion_report.hpp"
#include "etude/serving/convert_options.hpp"
#include "etude/serving/detail/ggml_writer.hpp"
#include "etude/serving/merge.hpp"
#include "etude/speech/description.hpp"

namespace etude {

namespace detail {

inline GgmlWriter ggml_writer_for(const ExportedModuleImpl& module) {
  Section description = description_of(module);
  if (description.get("prompt", std::string()) != "whisper" || !description.has("config")) {
    throw InputError("a ggml file holds only a model from `etude-export whisper`, and this is a " +
                     module.python_class() + ": convert into the ONNX or TorchScript file that is being served");
  }
  const auto packed = [&](const std::string& name) {
    if (!module.files().contains(name)) {
      throw InputError("the exported Whisper has no " + name + ": export a model whose folder has one");
    }
    return json_of({"the export's " + name, module.files().at(name)});
  };
  try {
    return {description.raw("config"), packed("preprocessor_config.json"), packed("tokenizer.json")};
  } catch (const nlohmann::json::exception& error) {
    throw InputError(concat("the exported Whisper's settings are damaged (", error.what(), "): export it again"));
  }
}

}  // namespace detail

/// Writes a Whisper from `etude-export` as whisper.cpp's own files are, with its matrices in 16 bits. `model` gives the
/// sizes and the tokens, and `weights` is from `tuned_weights`. The report lists the tensors that training has changed.
/// The file is whole or absent. Throws InputError for what such a file cannot hold, such as added tokens, an output
/// layer that is not tied, or a weight beyond 65504.
inline ConversionReport save_ggml(const ExportedModule& model, const TunedWeights& weights,
                                  const std::filesystem::path& output, const ConvertOptions& options = {}) {
  const detail::GgmlWriter writer = detail::ggml_writer_for(*model);
  detail::OutputFiles files;
  for (const std::filesystem::path& input : options.inputs) {
    files.protect(input);
  }
  ConvertedFile written{.path = output};
  files.write(output, [&](const detail::File& file) { written.replaced = writer.write(weights, file); });
  files.commit();
  return {.files = {written}};
}

}  // namespace etude
