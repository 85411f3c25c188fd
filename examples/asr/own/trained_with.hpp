// Finds the config, the tokens and the statistics that belong to some weights.
#pragma once

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>

#include "asr/own/settings.hpp"
#include "etude/checkpoint/inspect.hpp"
#include "etude/config/yaml.hpp"

namespace asr {

/// Whatever the folder's files say now, a checkpoint has all three in its own state. Weights that were set aside have a
/// number, and so have their copies of the files.
class TrainedWith {
 public:
  /// The name under which a checkpoint keeps them.
  static constexpr const char* kStateName = "etude-asr";

  /// `weights` is a run's folder, a checkpoint or a file. `dir` is the run's folder; by default, the weights' folder.
  explicit TrainedWith(const std::filesystem::path& weights, std::filesystem::path dir = {}) : dir_(std::move(dir)) {
    std::error_code code;
    const std::filesystem::path path = std::filesystem::weakly_canonical(weights, code);
    const std::filesystem::path folder = std::filesystem::is_directory(path, code) ? path : path.parent_path();
    dir_ = dir_.empty() ? folder : dir_;
    if (std::filesystem::exists(dir_ / ("tokens.json" + weights.extension().string()), code)) {
      suffix_ = weights.extension();
    }
    if (const auto saved = etude::read_checkpoint_state(folder); saved && saved->states.contains(kStateName)) {
      state_ = saved->states.at(kStateName);
    }
    tokens_file_ = state_.is_null() ? dir_ / ("tokens.json" + suffix_) : folder / "state.json";
  }

  const std::filesystem::path& tokens_file() const { return tokens_file_; }

  /// Not a list if the tokens are not known.
  nlohmann::json tokens() const { return state_.is_null() ? json_in(tokens_file_) : state_.at("tokens"); }

  DataProfile profile() const {
    return state_.is_null() ? DataProfile::load(dir_, suffix_)
                            : DataProfile{etude::AlphabetTokenizer(tokens().get<std::vector<std::string>>()),
                                          {state_.at("mean"), state_.at("std")}};
  }

  bool has_architecture() const {
    return !state_.is_null() || (tokens().is_array() && std::filesystem::exists(dir_ / ("config.yaml" + suffix_)));
  }

  Architecture architecture() const {
    etude::Config given = state_.is_null() ? etude::load_yaml(dir_ / ("config.yaml" + suffix_)) : etude::Config{};
    for (const auto& [key, text] : state_.is_null() ? etude::Facts{} : state_.at("model").get<etude::Facts>()) {
      std::string pointer = "/" + key;
      std::ranges::replace(pointer, '.', '/');
      given.values[nlohmann::json::json_pointer(pointer)] = nlohmann::json::parse(text);
    }
    etude::Section config(given);
    if (config.has("model") || !state_.is_null()) {
      config.tolerate_unknown();
    }
    return Architecture(config);
  }

 private:
  static nlohmann::json json_in(const std::filesystem::path& path) {
    return nlohmann::json::parse(std::ifstream(path), nullptr, /*allow_exceptions=*/false);
  }

  std::filesystem::path dir_;
  std::string suffix_;
  std::filesystem::path tokens_file_;
  nlohmann::json state_;
};

}  // namespace asr
