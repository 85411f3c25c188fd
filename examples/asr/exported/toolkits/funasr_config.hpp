// What a run's config takes from the config that a FunASR model was exported with.
#pragma once

#include <string>
#include <utility>

#include "asr/exported/allowed_keys.hpp"
#include "asr/exported/model.hpp"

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
  if (!config.values.contains("model_conf")) {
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

/// Removes from the model's sections what the export has found that FunASR does not read, since it may be a secret.
inline etude::Config without_unread_keys(etude::Config config, const ExportedModel& model) {
  for (const std::string& key : model.unread_keys) {
    const std::string section = key.substr(0, key.find('.'));
    const bool is_exported = std::ranges::count(kExportedKeys, section) + std::ranges::count(kLlmKeys, section) > 0;
    if (section != key && is_exported && config.values.contains(section) && config.values[section].is_object()) {
      config.values[section].erase(key.substr(section.size() + 1));
    }
  }
  return config;
}

}  // namespace asr
