// docs/config-keys.md has the keys that the readers ask for, with their defaults.
#include "asr/exported/recipe.hpp"
#include "asr/own/recipe.hpp"
#include "etude/config/yaml.hpp"
#include "support/exported.hpp"

namespace testing {
namespace {

using KeyDefaults = std::map<std::string, std::string>;

/// The page's rows by the setting that their heading names, such as "optim: sgd". Those for any config are under "".
std::map<std::string, KeyDefaults> keys_on_page() {
  std::map<std::string, KeyDefaults> tables;
  std::string setting;
  std::string prefix;
  const auto quoted = [](const std::string& text) { return etude::detail::split(text + "`", '`').at(1); };
  for (const std::string& line : etude::read_lines(ETUDE_SOURCE_DIR "/docs/config-keys.md")) {
    if (line.starts_with("##")) {
      setting = quoted(line).find(": ") != std::string::npos ? quoted(line) : "";
      tables[setting];
    } else if (line.starts_with("| Key")) {
      prefix = quoted(line).empty() ? "" : quoted(line) + ".";
    } else if (line.starts_with("| `optim: ") || line.starts_with("| `scheduler: ")) {
      const std::vector<std::string> items = etude::detail::split(line, '`');
      KeyDefaults& table = tables[items[1]];
      for (std::size_t i = 3; i < items.size(); i += 2) {
        const std::size_t colon = items[i].find(": ");
        table[items[1].substr(0, items[1].find(':')) + "_conf." + items[i].substr(0, colon)] =
            items[i].substr(colon + 2);
      }
    } else if (line.starts_with("| `")) {
      const std::vector<std::string> cells = etude::detail::split(line, '|');
      const std::string value =
          cells.at(2).starts_with(" `") ? quoted(cells[2]) : std::string(etude::detail::trimmed(cells[2]));
      const std::vector<std::string> keys = etude::detail::split(cells[1], '`');
      for (std::size_t i = 1; i < keys.size(); i += 2) {
        CHECK(tables[setting].emplace(prefix + keys[i], value).second);
      }
    }
  }
  return tables;
}

constexpr const char* kExportedSetting = "exported_model: FILE";

/// Reads a config as etude-asr does for one of FunASR's models.
void read_for_funasr(etude::Config config) {
  const nlohmann::json model{{"model", "Tiny"}, {"model_conf", nlohmann::json::object()}};
  ExportedCopy copy(exported_fixture("ctc.pt2"));
  copy.parsed.at("extra/etude.json")["recipe"] = {
      {"family", "funasr"}, {"model", "Tiny"}, {"config", model}, {"vocab_size", 2}, {"input_size", 80}};
  config.values.update(model);
  config.values.update(nlohmann::json::parse(R"({"frontend": "WavFrontend", "tokenizer": "CharTokenizer",
      "tokenizer_conf": {"token_list": ["a", "<unk>"]}, "specaug": "SpecAug", "specaug_conf": {"apply_time_mask": false}})"));
  asr::ExportedRecipe(config, asr::ExportedModel(copy.write()), 0);
}

/// What etude-asr asks for in a config with this setting. Sections stand for their keys.
KeyDefaults keys_asked_for(const std::string& setting) {
  const TempDir dir;
  etude::Config config = etude::load_yaml(
      dir.write("a.yaml", "train_data_set_list: a\nvalid_data_set_list: b\ndataset_conf: {batch_size: 1}\n" + setting));
  config.asked_keys = std::make_shared<KeyDefaults>();
  // A reader stops at a key that it requires, so each is given in turn.
  for (std::size_t known = 0; known == 0 || known < config.asked_keys->size();) {
    known = std::max<std::size_t>(1, config.asked_keys->size());
    if (setting == kExportedSetting) {
      read_for_funasr(config);
    } else {
      refusal_of([&] { asr::OwnRecipe(config, "a.yaml", 0); });
    }
    for (const auto& [key, value] : *config.asked_keys) {
      if (value == "required" && key.starts_with("scheduler_conf.")) {
        etude::apply_override(config, "++" + key + (key.ends_with("phase_ratio") ? "=[0.1, 0.4, 0.5]" : "=1"));
      }
    }
  }
  KeyDefaults keys = *config.asked_keys;
  std::erase_if(keys, [&](const auto& entry) {
    const auto next = config.asked_keys->lower_bound(entry.first + ".");
    return next != config.asked_keys->end() && next->first.starts_with(entry.first + ".");
  });
  return keys;
}

bool depends_on_a_choice(const std::string& key) {
  return key.starts_with("optim_conf") || key.starts_with("scheduler_conf");
}

TEST_CASE("the page of config keys is what the readers accept") {
  const std::map<std::string, KeyDefaults> page = keys_on_page();
  const KeyDefaults general = keys_asked_for("");
  std::string differences;
  for (const auto& [setting, listed] : page) {
    KeyDefaults asked = keys_asked_for(setting);
    std::erase_if(asked, [&, &setting = setting, &listed = listed](const auto& entry) {
      const std::string& key = entry.first;
      if (depends_on_a_choice(key)) {
        return key.ends_with(".groups") || key.ends_with(".foreach") || key.ends_with(".fused") ||
               !key.starts_with(setting.substr(0, setting.find(':')) + "_conf.");
      }
      const bool is_general =
          key == "dataset_conf" || key == "scheduler" || (general.contains(key) && general.at(key) == entry.second);
      return !setting.empty() && is_general && !listed.contains(key);
    });
    for (auto& [key, value] : asked) {
      const auto row = listed.find(key);
      // "varies" is for a default that follows from the machine or from other keys.
      if (row == listed.end() || (row->second != value && row->second != "varies")) {
        differences += c10::str("[", setting, "] ", key, " is ", value, "\n");
      }
    }
    for (const auto& [key, value] : listed) {
      differences += asked.contains(key) ? "" : c10::str("[", setting, "] no reader asks for ", key, "\n");
    }
  }
  INFO(differences);
  CHECK(differences.empty());
}

TEST_CASE("the page of config keys has every optimizer and scheduler") {
  const std::map<std::string, KeyDefaults> page = keys_on_page();
  for (const std::string key : {"optim", "scheduler"}) {
    const std::string refusal = refusal_of([&] { etude::TrainingConfig({.values = {{key, "????????????"}}}); });
    for (const std::string& name : etude::detail::split(refusal.substr(refusal.rfind("choose from ") + 11), ',')) {
      CAPTURE(key, name);
      CHECK((page.contains(c10::str(key, ":", name)) || name == " lambdalr"));  // which only C++ can build
    }
  }
}

}  // namespace
}  // namespace testing
