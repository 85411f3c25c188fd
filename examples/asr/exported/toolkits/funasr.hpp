// FunASR's models: the config is FunASR's, and AutoModel loads the run's folder.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "asr/exported/toolkits/funasr_config.hpp"
#include "asr/exported/toolkits/funasr_files.hpp"
#include "asr/exported/toolkits/toolkit.hpp"

namespace asr {

class FunAsrToolkit : public Toolkit {
 public:
  using Toolkit::Toolkit;

  etude::Config with_inherited(etude::Config config, Inheritance rules) const override {
    return without_unread_keys(over_own_config(std::move(config), model(), rules), model());
  }

  etude::Config own_config() const override {
    return {inherited_config(model().config, Inheritance::present), {{"", model().path.string()}}};
  }

  RunProcessor processor(etude::Section& config) const override { return funasr_processor(config, model()); }

  void read_keys(Recipe& recipe, const etude::Config& given) override {
    check_model_keys(recipe, given);
    read_dataset(recipe);
  }

  bool has_tags() const override { return has_tags_; }
  bool takes_working_dtype() const override { return true; }

  /// FunASR would apply the keys about the start to the trained weights too.
  nlohmann::json saved_config(nlohmann::json config) const override {
    for (const std::string& key : kStartKeys) {
      config.erase(key);
    }
    for (const char* key : {"sos", "eos", "NO_BIAS"}) {
      if (model().moved_ids.contains(key)) {
        config[key] = model().moved_ids.at(key);  // at the top, it comes before model_conf's
      }
    }
    return config;
  }

  void describe_folder(const RunProcessor& processor, FolderContent& content, nlohmann::json& config) const override {
    content.files.insert(processor.files.begin(), processor.files.end());
    content.files["configuration.json"] = list_of_files(processor.file_keys);
    config.update(processor.file_keys, /*merge_objects=*/true);  // a file counts by its content, wherever it is
  }

  Command command() const override {
    return [](const std::filesystem::path& weights) -> std::vector<std::string> {
      return {"python", "-c",
              c10::str("from funasr import AutoModel; print(AutoModel(model=", weights.parent_path(),
                       ", init_param=", weights, R"x().generate("AUDIO.wav")))x")};
    };
  }

  std::string changed_settings(const etude::Config& saved, const std::filesystem::path& /*dir*/,
                               const std::string& /*number*/) const override {
    const Keys parts{"/encoder", "/decoder", "/seaco_decoder", "/predictor"};
    return saved.values.contains("encoder")
               ? changes(values_of(saved.values, parts), values_of(model().config, parts), model().unread_keys)
               : "";
  }

 protected:
  /// The text of configuration.json, by which AutoModel finds the folder's files. `names` has further files by key.
  static std::string list_of_files(nlohmann::json names) {
    names.update({{"config", "config.yaml"}, {"init_param", "model.pt.recommended"}});
    return nlohmann::json{{"framework", "pytorch"},
                          {"task", "auto-speech-recognition"},
                          {"model", {{"type", "funasr"}}},
                          {"file_path_metas", names}}
        .dump(2);
  }

  /// `text` is from `changes`.
  void require_unchanged(const std::string& text) const {
    if (!text.empty()) {
      throw etude::InputError("the config has changed since " + model().path.string() + " was exported: " + text +
                              ". Export it again with the same config and overrides");
    }
  }

  void check_model_keys(Recipe& recipe, const etude::Config& given) const {
    const auto changed = [&](const Keys& keys) {
      const auto part_of = [&](const nlohmann::json& config) {
        nlohmann::json part = nlohmann::json::object();
        std::ranges::for_each(keys, [&](const std::string& key) { part[key] = config.value(key, nlohmann::json()); });
        return values_of(part, {"/"});
      };
      return changes(part_of(model().config), part_of(recipe.resolved));
    };
    require_unchanged(changed(kExportedKeys));
    std::ranges::for_each(kExportedKeys, [&](const std::string& key) { recipe.rest.has(key); });
    if (given.values.contains("init_param") && recipe.pretrained.empty() && !changed({"init_param"}).empty()) {
      throw etude::InputError("init_param is null, but " + model().path.string() + " holds the weights of " +
                              model().config.value("init_param", nlohmann::json()).dump() +
                              ": export it again with the same config and overrides");
    }
    if (changed(kStartKeys).empty()) {
      recipe.pretrained.clear();  // the export holds those weights, so this machine need not
    }
  }

 private:
  void read_dataset(Recipe& recipe) {
    recipe.rest.choose("dataset", has_tags_,
                       {{"AudioDataset", false}, {"AudioDatasetHotword", false}, {"SenseVoiceCTCDataset", true}});
    bool known = true;
    recipe.dataset_rest.choose("preprocessor_speech", known, {{"SpeechPreprocessSpeedPerturb", true}});
    recipe.dataset_rest.choose("preprocessor_text", known, {{"TextPreprocessSegDict", true}});
    etude::Section text_conf = recipe.dataset_rest.section("preprocessor_text_conf");
    if (text_conf.has("text_cleaner")) {  // which is all that this preprocessor applies
      text_conf.fail("text_cleaner", "is not supported: clean the manifest's transcripts beforehand");
    }
    text_conf.finish();
  }

  bool has_tags_ = false;
};

}  // namespace asr
