// A training config, read whole before any work starts.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "asr/augment.hpp"
#include "asr/settings.hpp"
#include "etude/config/training_config.hpp"

namespace asr {

/// A config for one of FunASR's models has keys that this program's model lacks. Those are listed, not refused.
inline etude::Section& own_part_of(etude::TrainingConfig& config) {
  if (config.rest.has("model")) {
    config.rest.pass_over({"model"});
    config.rest.tolerate_unknown();
    config.dataset_rest.tolerate_unknown();
  }
  return config.rest;
}

struct Recipe : etude::TrainingConfig {
  /// `ranks` is as in ProgramFacts.
  explicit Recipe(const etude::Config& config, int ranks = 0)
      : TrainingConfig(config, {.ranking = {"loss"}, .ranks = ranks}),
        architecture(own_part_of(*this)),
        augment(etude::options_from<AugmentOptions>(rest.section("specaug_conf"))) {
    rest.require<std::filesystem::path>("train_data_set_list");
    rest.read("recompute", architecture.model.recompute);
    rest.read("graphed", architecture.model.graphed);
    dataset_rest.read_within("pad_multiple", pad_multiple, 1, 4096);
    dataset_rest.read_within("feature_cache_gb", feature_cache_gb, 0.0, 1e6);
    dataset_rest.finish();
    rest.finish();
    checkpoints.handle_signals = true;
    if (wandb.follower.empty()) {
      wandb.follower = std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../share/etude/follow.py";
    }
  }

  /// Says that the model is not the one that the config names, if it names one.
  std::optional<etude::Notice> model_warning() const {
    if (!resolved.contains("model") || resolved.at("model").is_null()) {
      return std::nullopt;
    }
    return etude::Notice{.kind = etude::NoticeKind::warning,
                         .message = "the config names the model " + resolved.at("model").dump() +
                                    ", which etude-asr does not have: this run trains its own Conformer-CTC in that "
                                    "one's place, and FunASR cannot load the weights. Remove `model` if that is meant"};
  }

  /// The config to save with the weights: without what describes a model that was not trained.
  nlohmann::json true_config() const {
    nlohmann::json config = resolved;
    for (const std::string& path : model_warning() ? rest.passed_over() : std::vector<std::string>{}) {
      const std::size_t dot = path.find('.');
      if (config.erase(path) == 0 && config.contains(path.substr(0, dot)) && config[path.substr(0, dot)].is_object()) {
        config[path.substr(0, dot)].erase(path.substr(dot + 1));
      }
    }
    return config;
  }

  Architecture architecture;
  AugmentOptions augment;
  /// Fewer distinct shapes let LibTorch reuse its convolution plans.
  std::int64_t pad_multiple = 16;
  double feature_cache_gb = 4;
};

}  // namespace asr
