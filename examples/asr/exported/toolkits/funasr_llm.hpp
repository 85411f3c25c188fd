// FunASR's LLMASR. Its config names the encoder's and the language model's own folders, so a run's folder needs only
// what was trained. FunASR gets a LoRA adapter by loading the language model through the run's folder.
#pragma once

#include <string>
#include <utility>

#include "asr/exported/toolkits/funasr.hpp"
#include "asr/exported/toolkits/transformers_files.hpp"

namespace asr {

class FunAsrLlmToolkit final : public FunAsrToolkit {
 public:
  using FunAsrToolkit::FunAsrToolkit;

  etude::Config with_inherited(etude::Config config, Inheritance rules) const override {
    config = FunAsrToolkit::with_inherited(std::move(config), rules);
    config.values.erase("specaug");  // LLMASR builds that part, and never calls it
    config.values.emplace("prompt", model().config.value("prompt", nlohmann::json()));  // for FunASR's inference
    return config;
  }

  /// The config's own classes come from other packages, so the export has said what they do.
  RunProcessor processor(etude::Section& config) const override {
    return Toolkit::processor(config);  // NOLINT(bugprone-parent-virtual-call)
  }

  void read_keys(Recipe& recipe, const etude::Config& given) override {
    check_model_keys(recipe, given);
    check_llm_keys(recipe);
    dir_ = recipe.output_dir;
    std::ranges::copy(model().base_tensors, std::back_inserter(recipe.checkpoints.export_excludes));
  }

  bool takes_working_dtype() const override { return false; }

  void describe_folder(const RunProcessor& /*processor*/, FolderContent& content,
                       nlohmann::json& config) const override {
    config["decoder"] = {{"prompt", model().config.value("prompt", nlohmann::json())},
                         {"dataset", model().config.value("dataset", nlohmann::json())}};
    // from_pretrained would take another run's files for the language model.
    content.stale_files = {"model.safetensors", "config.json", "adapter_model.safetensors"};
    nlohmann::json names = nlohmann::json::object();
    if (model().is_adapter()) {
      content.files["adapter_config.json"] = hugging_face_files(model())["adapter_config.json"];
      names["llm_conf"]["init_param_path"] = ".";
    } else {
      content.stale_files.emplace_back("adapter_config.json");
    }
    content.files["configuration.json"] = list_of_files(std::move(names));
  }

  void prepare(FolderContent& content, const std::set<etude::TokenIds>& /*prompts*/, bool resumes) const override {
    std::error_code code;
    const auto base = etude::Section({model().config}).section("llm_conf").get("init_param_path", std::string());
    if (!resumes && std::filesystem::equivalent(base, content.dir, code)) {
      throw etude::InputError("output_dir is " + base + ", which holds the language model: train into another folder");
    }
  }

  void finish(const etude::Summary& summary) const override {
    if (model().is_adapter()) {
      write_hf_weights(summary.weights.empty() ? dir_ / "model.pt" : summary.weights, dir_, model());
    }
  }

  /// A new export may decode in another way.
  std::string changed_settings(const etude::Config& saved, const std::filesystem::path& /*dir*/,
                               const std::string& /*number*/) const override {
    const auto [exported, run] = fixed_keys(saved.values);
    Keys ignored = model().unread_keys;
    ignored.insert(ignored.end(), {"max_new_tokens", "length_penalty"});
    return changes(run, exported, ignored);
  }

 private:
  /// The keys that the export has made into its model, its prompt, its front end and its tokenizer: their values in the
  /// export, and in a run with this config.
  std::pair<etude::Facts, etude::Facts> fixed_keys(const nlohmann::json& run) const {
    const auto fixed_in = [](const nlohmann::json& config) {
      etude::Facts facts = values_of(
          config, {"/audio_", "/llm", "/frontend", "/tokenizer", "/max_new_tokens", "/length_penalty", "/prompt",
                   "/dataset_conf/prompt", "/dataset_conf/audio_", "/dataset_conf/preprocessor_text"});
      if (config.contains("dataset")) {
        facts["dataset"] = config.at("dataset").dump();
      }
      return facts;
    };
    etude::Facts present = fixed_in(run);
    present.merge(fixed_in(model().config));  // a run need not repeat a key
    return {fixed_in(model().config), present};
  }

  void check_llm_keys(Recipe& recipe) const {
    const auto [exported, run] = fixed_keys(recipe.resolved);
    require_unchanged(changes(exported, run, model().unread_keys));
    for (const Keys& keys : {kLlmKeys, Keys{"frontend", "frontend_conf", "tokenizer", "tokenizer_conf", "dataset"}}) {
      std::ranges::for_each(keys, [&](const std::string& key) { recipe.rest.has(key); });
    }
    for (const char* key :
         {"prompt", "preprocessor_text", "audio_adaptor_downsample_rate", "audio_encoder_downsample_rate"}) {
      recipe.dataset_rest.has(key);
    }
    bool known = true;
    recipe.dataset_rest.choose("preprocessor_speech", known, {{"SpeechPreprocessSpeedPerturb", true}});
  }

  std::filesystem::path dir_;
};

}  // namespace asr
