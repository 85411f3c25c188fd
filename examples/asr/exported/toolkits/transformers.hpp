// Hugging Face's models: from_pretrained loads the run's folder.
#pragma once

#include <fstream>
#include <iostream>
#include <optional>
#include <string>

#include "asr/exported/toolkits/toolkit.hpp"
#include "asr/exported/toolkits/transformers_files.hpp"
#include "etude/report/printable.hpp"

namespace asr {

class TransformersToolkit : public Toolkit {
 public:
  using Toolkit::Toolkit;

  RunProcessor processor(etude::Section& config) const override {
    RunProcessor processor = Toolkit::processor(config);
    processor.files.erase("tokenizer_config.json");  // each version of transformers writes it in its own way
    return processor;
  }

  void read_keys(Recipe& recipe, const etude::Config& given) override {
    Toolkit::read_keys(recipe, given);
    dir_ = recipe.output_dir;
    recipe.rest.read("hf_weights", weights_);
    if (weights_ && (!weights_->starts_with("model.pt") || weights_->find('/') != std::string::npos)) {
      recipe.rest.fail("hf_weights", "must be model.pt, model.pt.best or model.pt.avg<n>");
    }
  }

  void describe_folder(const RunProcessor& processor, FolderContent& content, nlohmann::json& config) const override {
    Toolkit::describe_folder(processor, content, config);
    content.files.merge(hugging_face_files(model()));
    config["model_conf"] = model().config;
    content.ignored_keys.insert(content.ignored_keys.end(),
                                {"model_conf._name_or_path", "model_conf.transformers_version"});
    // from_pretrained would mix an earlier run's files with this run's.
    content.stale_files = {"model.safetensors", "config.json", "adapter_model.safetensors", "adapter_config.json"};
    std::erase_if(content.stale_files, [&](const std::string& name) { return content.files.contains(name); });
  }

  void prepare(FolderContent& content, const std::set<etude::TokenIds>& prompts, bool resumes) const override {
    if (!resumes && model().is_adapter()) {
      require_apart_from_base(content.dir, content.files);
    }
    set_generation_prompt(content.files, prompts);
  }

  void finish(const etude::Summary& summary) const override {
    const std::filesystem::path source =
        weights_ || summary.weights.empty() ? dir_ / weights_.value_or("model.pt") : summary.weights;
    write_hf_weights(source, dir_, model());
    std::cout << etude::printable("wrote " + (dir_ / model().weights_file).string() + " from " +
                                  source.filename().string())
              << '\n';
  }

  Command command() const override {
    return [this](const std::filesystem::path& /*weights*/) { return hugging_face_command(dir_, model()); };
  }

  std::string changed_settings(const etude::Config& /*saved*/, const std::filesystem::path& dir,
                               const std::string& number) const override {
    const std::string name = model().is_adapter() ? "adapter_config.json" : "config.json";
    std::ifstream kept(dir / (name + number));
    if (!kept) {
      return "";
    }
    const Keys keys{
        "/lora_alpha",          "/use_rslora",         "/encoder_attention_heads", "/decoder_attention_heads",
        "/activation_function", "/num_attention_heads"};
    return changes(values_of(nlohmann::json::parse(kept, nullptr, false), keys),
                   values_of(nlohmann::json::parse(model().packed(name).bytes, nullptr, false), keys));
  }

 private:
  std::filesystem::path dir_;
  /// Which of the run's weights files becomes Hugging Face's; by default, the recommended one.
  std::optional<std::string> weights_;
};

}  // namespace asr
