// Ties an output folder to its recipe.
#pragma once

#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "asr/recipe.hpp"
#include "etude/config/yaml.hpp"
#include "etude/core/run.hpp"

namespace asr {

/// A callback that writes what decoding needs, once the trainer has accepted the run. On a resume it checks what the
/// trainer cannot see: the settings that change the model's meaning without changing a shape.
class ModelFolder {
 public:
  static constexpr const char* state_name = "etude-asr";

  /// `notices` are told when the run begins. The profile must outlive this.
  ModelFolder(const Recipe& recipe, DataProfile& profile, std::vector<etude::Notice> notices)
      : dir_(recipe.output_dir),
        config_(recipe.true_config()),
        idle_keys_(recipe.rest.passed_over()),
        model_warning_(recipe.model_warning()),
        profile_(&profile),
        notices_(std::move(notices)) {}

  void on_fit_begin(etude::Run& run) const {
    if (run.world().rank() != 0) {
      return;
    }
    std::map<std::string, std::string> files = profile_->files();
    files["config.yaml"] = etude::to_yaml(config_);
    for (const auto& [name, text] : files) {
      if (!run.resumed()) {
        keep_copy(dir_ / name, text);
      }
      etude::save_text(dir_ / name, text);
    }
    for (const etude::Notice& notice : notices_) {
      run.tell(notice);
    }
    run.tell({.message = "training on " + std::to_string(run.world().size()) + " x " +
                         c10::DeviceTypeName(run.world().device().type(), /*lower_case=*/true) + " into " +
                         dir_.string()});
  }

  void on_fit_end(etude::Run& run) const {
    if (model_warning_ && run.world().rank() == 0) {
      run.tell(*model_warning_);
    }
  }

  etude::State save_state() const {
    return {.values = {{"model", values_of(kModelKeys)},
                       {"training", values_of(kTrainingKeys)},
                       {"tokens", profile_->tokens.symbols()},
                       {"mean", profile_->cmvn.mean},
                       {"std", profile_->cmvn.deviation}}};
  }

  void load_state(const etude::State& state) {
    const std::string way_on = ". Undo that, or train into a new folder with ++init_param=" + dir_.string();
    if (const std::string changed = changes(state.values.at("model"), values_of(kModelKeys)); !changed.empty()) {
      throw etude::InputError("cannot resume in " + dir_.string() + ": " + changed + way_on);
    }
    if (state.values.at("tokens") != profile_->tokens.symbols()) {
      throw etude::InputError("cannot resume in " + dir_.string() + ": the transcripts have other characters" + way_on);
    }
    if (const std::string changed = changes(state.values.at("training"), values_of(kTrainingKeys)); !changed.empty()) {
      notices_.push_back({.kind = etude::NoticeKind::warning, .message = "changed since the checkpoint: " + changed});
    }
    // The weights were trained on features normalised by these, whatever the data or the machine gives now.
    profile_->cmvn = {state.values.at("mean"), state.values.at("std")};
  }

 private:
  using Keys = std::vector<std::string>;
  static inline const Keys kModelKeys{"/frontend_conf", "/encoder_conf"};
  static inline const Keys kTrainingKeys{"/specaug_conf",
                                         "/model_conf",
                                         "/optim_conf",
                                         "/scheduler",
                                         "/train_conf/use_bf16",
                                         "/train_conf/use_fp16",
                                         "/dataset_conf/pad_multiple"};

  /// Gives a file that is about to get another `text` a number, unless the trainer has set a copy aside with weights.
  static void keep_copy(const std::filesystem::path& path, const std::string& text) {
    const auto content = [](const std::filesystem::path& file) {
      return std::string(std::istreambuf_iterator<char>(std::ifstream(file, std::ios::binary).rdbuf()), {});
    };
    if (!std::filesystem::exists(path) || content(path) == text) {
      return;
    }
    std::filesystem::path copy;
    for (int number = 1; copy.empty() || (std::filesystem::exists(copy) && content(copy) != content(path)); ++number) {
      copy = path.string() + "." + std::to_string(number);
    }
    std::filesystem::rename(path, copy);
  }

  /// The config's values under these JSON pointers, by dotted key.
  etude::Facts values_of(const Keys& prefixes) const {
    const nlohmann::json flat = config_.flatten();
    etude::Facts facts;
    for (const auto& item : flat.items()) {
      if (!item.value().is_null() &&
          std::ranges::any_of(prefixes, [&](const std::string& prefix) { return item.key().starts_with(prefix); })) {
        std::string key = item.key().substr(1);
        std::ranges::replace(key, '/', '.');
        facts[key] = item.value().dump();
      }
    }
    return facts;
  }

  /// Keys that have no effect do not count.
  std::string changes(const nlohmann::json& before, const nlohmann::json& now) const {
    nlohmann::json all = before;
    all.update(now);
    std::ostringstream text;
    for (const auto& item : all.items()) {
      if (std::ranges::any_of(idle_keys_, [&](auto& key) { return (item.key() + ".").starts_with(key + "."); })) {
        continue;
      }
      const std::string was = before.value(item.key(), "absent");
      if (const std::string is = now.value(item.key(), "absent"); was != is) {
        text << (text.view().empty() ? "" : ", ") << item.key() << " was " << was << " and is " << is;
      }
    }
    return text.str();
  }

  std::filesystem::path dir_;
  nlohmann::json config_;
  std::vector<std::string> idle_keys_;
  std::optional<etude::Notice> model_warning_;
  DataProfile* profile_;
  std::vector<etude::Notice> notices_;
};

}  // namespace asr
