// Ties an output folder to its recipe.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "asr/settings.hpp"
#include "etude/config/yaml.hpp"
#include "etude/core/run.hpp"

namespace asr {

/// A callback that writes what decoding needs, once the trainer has accepted the run. On a resume it checks what the
/// trainer cannot see: the settings that change the model's meaning without changing a shape.
class ModelFolder {
 public:
  static constexpr const char* state_name = "etude-asr";

  /// `notices` are told when the run begins. The profile must outlive this.
  ModelFolder(std::filesystem::path dir, nlohmann::json config, DataProfile& profile,
              std::vector<etude::Notice> notices)
      : dir_(std::move(dir)), config_(std::move(config)), profile_(&profile), notices_(std::move(notices)) {}

  void on_fit_begin(etude::Run& run) const {
    if (run.world().rank() != 0) {
      return;
    }
    etude::save_text(dir_ / "config.yaml", etude::to_yaml(config_));
    profile_->save(dir_);
    for (const etude::Notice& notice : notices_) {
      run.tell(notice);
    }
    run.tell({.message = "training on " + std::to_string(run.world().size()) + " x " +
                         c10::DeviceTypeName(run.world().device().type(), /*lower_case=*/true) + " into " +
                         dir_.string()});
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

  static std::string changes(const nlohmann::json& before, const nlohmann::json& now) {
    nlohmann::json all = before;
    all.update(now);
    std::ostringstream text;
    for (const auto& item : all.items()) {
      const std::string was = before.value(item.key(), "absent");
      if (const std::string is = now.value(item.key(), "absent"); was != is) {
        text << (text.view().empty() ? "" : ", ") << item.key() << " was " << was << " and is " << is;
      }
    }
    return text.str();
  }

  std::filesystem::path dir_;
  nlohmann::json config_;
  DataProfile* profile_;
  std::vector<etude::Notice> notices_;
};

}  // namespace asr
