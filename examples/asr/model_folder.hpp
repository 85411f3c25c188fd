// Ties an output folder to its recipe.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "asr/folder_files.hpp"
#include "asr/recipe.hpp"
#include "etude/config/yaml.hpp"
#include "etude/core/run.hpp"

namespace asr {

/// A callback that writes what decoding needs, once the trainer has accepted the run. On a resume it checks what the
/// trainer cannot see: the settings that change the model's meaning without changing a shape.
class ModelFolder {
 public:
  static constexpr const char* state_name = "etude-asr";

  /// `notices` are told when the run begins. The profile must outlive this. It gets its statistics from the checkpoint,
  /// or else from `compute_cmvn`.
  ModelFolder(const Recipe& recipe, DataProfile& profile, std::function<etude::Cmvn()> compute_cmvn,
              std::vector<etude::Notice> notices)
      : dir_(recipe.output_dir),
        config_(recipe.effective_config()),
        idle_keys_(recipe.rest.ignored_keys()),
        model_warning_(recipe.model_warning()),
        profile_(&profile),
        compute_cmvn_(std::move(compute_cmvn)),
        notices_(std::move(notices)) {}

  void on_fit_begin(etude::Run& run) const {
    if (profile_->cmvn.mean.empty()) {
      profile_->cmvn = compute_cmvn_();
    }
    if (run.world().rank() != 0) {
      return;
    }
    Files files = profile_->files();
    files["config.yaml"] = etude::to_yaml(config_);
    begin_folder(run, dir_, files, notices_);
  }

  void on_fit_end(etude::Run& run) const {
    if (model_warning_ && run.world().rank() == 0) {
      run.tell(*model_warning_);
    }
  }

  etude::State save_state() const {
    return {.values = {{"model", values_of(config_, kModelKeys)},
                       {"training", values_of(config_, kTrainingKeys)},
                       {"tokens", profile_->tokens.symbols()},
                       {"mean", profile_->cmvn.mean},
                       {"std", profile_->cmvn.deviation}}};
  }

  void load_state(const etude::State& state) {
    const std::string way_on = ". Undo that, or train into a new folder with ++init_param=" + dir_.string();
    if (const std::string changed = changes(state.values.at("model"), values_of(config_, kModelKeys), idle_keys_);
        !changed.empty()) {
      throw etude::InputError("cannot resume in " + dir_.string() + ": " + changed + way_on);
    }
    if (state.values.at("tokens") != profile_->tokens.symbols()) {
      throw etude::InputError("cannot resume in " + dir_.string() + ": the transcripts have other characters" + way_on);
    }
    if (const std::string changed = changes(state.values.at("training"), values_of(config_, kTrainingKeys), idle_keys_);
        !changed.empty()) {
      notices_.push_back({.kind = etude::NoticeKind::warning, .message = "changed since the checkpoint: " + changed});
    }
    // The weights were trained on features normalised by these, whatever the data or the machine gives now.
    profile_->cmvn = {state.values.at("mean"), state.values.at("std")};
  }

 private:
  static inline const Keys kModelKeys{"/frontend_conf", "/encoder_conf", "/head", "/transducer_conf"};
  static inline const Keys kTrainingKeys{"/specaug_conf",
                                         "/model_conf",
                                         "/optim_conf",
                                         "/scheduler",
                                         "/train_conf/use_bf16",
                                         "/train_conf/use_fp16",
                                         "/dataset_conf/pad_multiple"};

  std::filesystem::path dir_;
  nlohmann::json config_;
  std::vector<std::string> idle_keys_;
  std::optional<etude::Notice> model_warning_;
  DataProfile* profile_;
  std::function<etude::Cmvn()> compute_cmvn_;
  std::vector<etude::Notice> notices_;
};

}  // namespace asr
