// A config for an exported model, read whole before any work starts.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "asr/exported/allowed_keys.hpp"
#include "asr/exported/processor.hpp"
#include "asr/recipe.hpp"
#include "asr/scores.hpp"

namespace asr {

/// The keys of a FunASR config that say which weights the model starts from.
inline const Keys kStartKeys{"init_param", "scope_map", "excludes"};

/// Whether a config's `model` is the export's: by its class, its folder, or its name on a hub or on another machine.
inline bool names_model(const std::filesystem::path& given, const ExportedModel& model) {
  if (std::filesystem::is_directory(given) && std::filesystem::is_directory(model.folder)) {
    return std::filesystem::equivalent(given, model.folder);
  }
  return given == model.name || (given / "").parent_path().filename() == model.folder.filename();
}

/// As in FunASR, a config without `model_conf` only changes the config of a pretrained model.
inline etude::Config over_own_config(etude::Config config, const ExportedModel& model, Inheritance rules) {
  if (model.family == Family::funasr && !config.values.contains("model_conf")) {
    if (const std::string given = etude::Section(config).get("model", model.name); !names_model(given, model)) {
      throw etude::InputError("the config's model is " + given + ", but " + model.path.string() + " holds " +
                              (model.folder.empty() ? "a " + model.name : model.folder.string()) +
                              ": export that model, or remove the key");
    }
    nlohmann::json values = inherited_config(model.config, rules);
    if (rules == Inheritance::present) {
      adapt_updates(values, config.values);
    }
    if (model.has_error_rates()) {
      erase_ranking(values);
    }
    values["model"] = model.name;
    require_plain_classes(values, model.path.string());
    for (const auto& item : values.items()) {
      // A reference would let the file read the user's keys.
      if (item.value().dump().find("${") != std::string::npos) {
        throw etude::InputError(model.path.string() + " has a ${...} in " + item.key() +
                                ": write the value in its place, and export the model again");
      }
      if (!config.values.contains(item.key())) {
        config.origins[item.key()] = model.path.string();
      }
    }
    values.update(config.values, /*merge_objects=*/true);
    values["model"] = model.name;
    config.values = std::move(values);
  }
  return config;
}

/// Adam's own default of 0.001 suits an adapter, but ruins a pretrained Whisper or wav2vec2 within a few updates.
inline etude::Config with_fine_tuning_rate(etude::Config config, const ExportedModel& model, Inheritance rules) {
  const auto given = [&](const char* key) { return config.values.value(key, nlohmann::json()); };
  const nlohmann::json options = given("optim_conf");
  const bool is_adam = given("optim").is_null() || given("optim") == "adam" || given("optim") == "adamw";
  const bool lacks_rate = options.is_null() || (options.is_object() && options.value("lr", nlohmann::json()).is_null());
  if (rules == Inheritance::present && model.family != Family::funasr && !model.is_adapter() && is_adam && lacks_rate &&
      given("optimizers").is_null()) {
    config.values["optim_conf"]["lr"] = model.family == Family::whisper ? 1e-5 : 1e-4;
  }
  return config;
}

/// Removes from the model's sections what the export has found that FunASR does not read, since it may be a secret.
inline etude::Config without_unread_keys(etude::Config config, const ExportedModel& model) {
  for (const std::string& key : model.unread_keys) {
    const std::string section = key.substr(0, key.find('.'));
    if (section != key && std::ranges::count(kExportedKeys, section) > 0 && config.values.contains(section) &&
        config.values[section].is_object()) {
      config.values[section].erase(key.substr(section.size() + 1));
    }
  }
  return config;
}

/// An earlier export of a model with a decoder has no error rate.
inline etude::Criterion ranking_of(const ExportedModel& model) {
  if (model.has_error_rates()) {
    return {"cer"};
  }
  return model.has_stat("acc") ? etude::Criterion{"acc", etude::Better::higher} : etude::Criterion{};
}

class ExportedRecipe : public Recipe {
 public:
  /// `ranks` is as in ProgramFacts.
  ExportedRecipe(const etude::Config& config, const ExportedModel& model, int ranks,
                 Inheritance rules = Inheritance::present)
      : Recipe(without_unread_keys(over_own_config(with_fine_tuning_rate(config, model, rules), model, rules), model),
               {.ranking = ranking_of(model), .ranks = ranks},
               /*default_pad_multiple=*/1),
        processor(rest, model),
        recompute(submodules_at("recompute")) {
    if (rest.has("graphed") && !rest.raw("graphed").is_boolean()) {
      graphs = Graphs::parts;
      graphed = submodules_at("graphed");
    } else {
      read_graphed();
      graphed = graphs == Graphs::whole || (graphs == Graphs::automatic && recompute.empty()) ? Keys{""} : Keys{};
    }
    rest.has("exported_model");
    rest.read(kIgnoreCaseKey, ignore_case_and_punctuation);
    if (model.family == Family::funasr) {
      check_model_keys(config, model);
      read_dataset();
    } else {
      read_hugging_face_keys(model, rules);
    }
    read_specaug(model);
    dataset_rest.ignore({"int_pad_value"});  // the model says what it ignores
    dataset_rest.finish();
    rest.finish();
  }

  /// The config to save with the weights. FunASR would apply the keys about the start to the trained weights too.
  nlohmann::json saved_config(const ExportedModel& model) const {
    nlohmann::json config = effective_config(kLoaderKeys);
    config["exported_model"] = std::filesystem::absolute(model.path).lexically_normal().string();
    for (const std::string& key : model.family == Family::funasr ? kStartKeys : Keys{}) {
      config.erase(key);
    }
    for (const char* key : {"sos", "eos"}) {
      if (model.moved_ids.contains(key)) {
        config[key] = model.moved_ids.at(key);  // at the top, it comes before model_conf's
      }
    }
    return config;
  }

  Processor processor;
  /// Submodules, by name. The whole model's name is empty.
  std::vector<std::string> recompute;
  std::vector<std::string> graphed;
  std::optional<etude::SpecAugment> spec_augment;
  /// Whether a transcript comes after SenseVoice's four tags.
  bool has_tags = false;
  /// Which of the run's weights files becomes Hugging Face's; by default, the recommended one.
  std::optional<std::string> hf_weights;
  /// By default, only Whisper's scores do.
  std::optional<bool> ignore_case_and_punctuation;

 private:
  std::vector<std::string> submodules_at(const std::string& key) {
    if (rest.has(key) && rest.raw(key) == true) {
      rest.fail(key, "must name submodules of an exported model, as in [encoder.encoders.*]");
    }
    return rest.has(key) && rest.raw(key) != false ? rest.get(key, std::vector<std::string>{}) : Keys{};
  }

  void check_model_keys(const etude::Config& given, const ExportedModel& model) {
    const auto changed = [&](const Keys& keys) {
      const auto part_of = [&](const nlohmann::json& config) {
        nlohmann::json part = nlohmann::json::object();
        std::ranges::for_each(keys, [&](const std::string& key) { part[key] = config.value(key, nlohmann::json()); });
        return values_of(part, {"/"});
      };
      return changes(part_of(model.config), part_of(resolved));
    };
    if (const std::string text = changed(kExportedKeys); !text.empty()) {
      throw etude::InputError("the config has changed since " + model.path.string() + " was exported: " + text +
                              ". Export it again with the same config and overrides");
    }
    std::ranges::for_each(kExportedKeys, [&](const std::string& key) { rest.has(key); });
    if (given.values.contains("init_param") && pretrained.empty() && !changed({"init_param"}).empty()) {
      throw etude::InputError("init_param is null, but " + model.path.string() + " holds the weights of " +
                              model.config.value("init_param", nlohmann::json()).dump() +
                              ": export it again with the same config and overrides");
    }
    if (changed(kStartKeys).empty()) {
      pretrained.clear();  // the export holds those weights, so this machine need not
    }
  }

  void read_dataset() {
    rest.choose("dataset", has_tags, {{"AudioDataset", false}, {"SenseVoiceCTCDataset", true}});
    bool known = true;
    dataset_rest.choose("preprocessor_speech", known, {{"SpeechPreprocessSpeedPerturb", true}});
    dataset_rest.choose("preprocessor_text", known, {{"TextPreprocessSegDict", true}});
    etude::Section text_conf = dataset_rest.section("preprocessor_text_conf");
    if (text_conf.has("text_cleaner")) {  // which is all that this preprocessor applies
      text_conf.fail("text_cleaner", "is not supported: clean the manifest's transcripts beforehand");
    }
    text_conf.finish();
  }

  void read_hugging_face_keys(const ExportedModel& model, Inheritance rules) {
    if (rest.has("model")) {
      rest.fail("model", "is for FunASR's models, but " + model.path.string() + " is a " + model.name + ": remove it");
    }
    rest.read("hf_weights", hf_weights);
    if (hf_weights && (!hf_weights->starts_with("model.pt") || hf_weights->find('/') != std::string::npos)) {
      rest.fail("hf_weights", "must be model.pt, model.pt.best or model.pt.avg<n>");
    }
    if (model.family != Family::whisper) {
      return;
    }
    if (data.sampler.batch_type != etude::BatchType::example) {
      dataset_rest.fail("batch_type", "must be example for Whisper, which pads every recording to the same length");
    }
    // FunASR's limits would leave out recordings of 21 to 30 s.
    const etude::LengthLimits none;
    data.limits.max_source_length = dataset_rest.get("max_source_length", none.max_source_length);
    data.limits.max_token_length = dataset_rest.get("max_token_length", none.max_token_length);
    if (rules == Inheritance::released) {
      data.limits.max_target_length = std::min(data.limits.max_target_length, model.limits.tokens.high);
    }
  }

  void read_specaug(const ExportedModel& model) {
    if (!rest.has("specaug")) {
      rest.ignore({"specaug_conf"});
      return;
    }
    bool stacked = false;
    rest.choose("specaug", stacked, {{"SpecAug", false}, {"SpecAugLFR", true}});
    if (model.family == Family::wav2vec2) {
      rest.fail("specaug", "needs a spectrogram, but wav2vec2 takes the waveform: remove it");
    }
    etude::Section conf = rest.section("specaug_conf");
    etude::SpecAugmentOptions options;
    read_options(conf, options);
    if (!stacked && conf.has("lfr_rate")) {
      conf.fail("lfr_rate", "is for SpecAugLFR: remove it, or set specaug to that");
    }
    conf.finish();
    spec_augment = conf.checked([&] { return etude::SpecAugment(options); });
  }
};

}  // namespace asr
