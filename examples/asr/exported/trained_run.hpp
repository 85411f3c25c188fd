// A run of an exported model, checked against its export: the weights that it started from, and those that it made.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "asr/chosen_weights.hpp"
#include "asr/commands.hpp"
#include "asr/exported/recognizer.hpp"
#include "asr/exported/task.hpp"

namespace asr {

class TrainedRun {
 public:
  /// Throws InputError unless the folder has a run of an exported model, and the export is that run's.
  explicit TrainedRun(const ConvertArguments& arguments)
      : dir_(arguments.model_dir),
        weights_(chosen_weights(dir_, arguments.weights)),
        config_(config_of(arguments, weights_)),
        model_(path_in(config_)),
        start_(recorded_start(dir_, weights_)) {
    require_own_export(model_, config_, dir_, weights_);
    load_into(model_, {.path = weights_, .strict = true});
  }

  const std::filesystem::path& weights() const { return weights_; }
  const etude::ExportedModule& tuned() const { return model_.module; }

  /// The model as the export has it.
  etude::ExportedModule exported() const { return etude::load_exported(model_.path); }

  /// The `init_param`s that the run loaded over the export's weights, at the paths `moved` if any are given.
  std::vector<etude::PretrainedOptions> init_params(const std::vector<std::filesystem::path>& moved) const {
    std::vector<etude::PretrainedOptions> all = start_.options();
    if (!moved.empty()) {
      all.resize(moved.size());
    }
    for (std::size_t i = 0; i < all.size(); ++i) {
      all[i].path = moved.empty() ? all[i].path : moved[i];
      if (!std::filesystem::exists(all[i].path)) {
        throw etude::InputError("the run started from " + all[i].path.string() +
                                ", which is not there: name those weights with --init-param");
      }
    }
    return all;
  }

  /// The export, the weights that the run started from, and the run's own files and checkpoints.
  std::vector<std::filesystem::path> files() const {
    std::vector<std::filesystem::path> files{model_.path, weights_, dir_ / model_.weights_file};
    files.insert(files.end(), start_.files.begin(), start_.files.end());
    for (const auto& entry : std::filesystem::directory_iterator(dir_)) {
      const std::string name = entry.path().filename().string();
      if (name.starts_with("model.pt") || name.starts_with("config") || name.find(".json") != std::string::npos ||
          model_.module->files().contains(name)) {
        files.push_back(entry.path());
      }
    }
    if (std::filesystem::is_directory(dir_ / "checkpoints")) {
      for (const auto& entry : std::filesystem::recursive_directory_iterator(dir_ / "checkpoints")) {
        files.push_back(entry.path());
      }
    }
    return files;
  }

 private:
  static etude::Config config_of(const ConvertArguments& arguments, const std::filesystem::path& weights) {
    if (!std::filesystem::is_directory(arguments.model_dir) || !std::filesystem::exists(weights)) {
      throw etude::InputError(
          "there is no " +
          (std::filesystem::is_directory(arguments.model_dir) ? weights : arguments.model_dir).string() +
          ": check --model-dir and --weights");
    }
    const std::optional<etude::Config> config =
        exported_config({.model_dir = arguments.model_dir, .exported_model = arguments.exported_model}, weights);
    if (!config) {
      throw etude::InputError(arguments.model_dir.string() +
                              " has no run of an exported model, and no other runtime has a file of etude-asr's own "
                              "model: decode that with `etude-asr decode`, or train a model from etude-export");
    }
    return *config;
  }

  static std::filesystem::path path_in(const etude::Config& config) {
    auto path = etude::Section(config).require<std::filesystem::path>("exported_model");
    if (!std::filesystem::exists(path)) {
      throw etude::InputError("there is no " + path.string() +
                              ", which converting needs: name the run's file with --exported-model");
    }
    return path;
  }

  std::filesystem::path dir_;
  std::filesystem::path weights_;
  etude::Config config_;
  ExportedModel model_;
  StartingWeights start_;
};

}  // namespace asr
