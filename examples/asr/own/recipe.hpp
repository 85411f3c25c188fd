// A config for the program's own model, read whole before any work starts.
#pragma once

#include <optional>

#include "asr/own/settings.hpp"
#include "asr/recipe.hpp"
#include "etude/speech/augment.hpp"

namespace asr {

struct OwnRecipe : Recipe {
  /// `ranks` is as in ProgramFacts.
  OwnRecipe(const etude::Config& config, std::filesystem::path config_file, int ranks)
      : Recipe(config, {.ranking = {"loss"}, .ranks = ranks}, /*default_pad_multiple=*/16),
        architecture(rest),
        augment(etude::options_from<etude::AugmentOptions>(rest.section("specaug_conf"))),
        file(std::move(config_file)) {
    rest.has("exported_model");
    rest.ignore({"model"});
    rest.read("recompute", architecture.model.recompute);
    rest.read("graphed", architecture.model.graphed);
    dataset_rest.finish();
    rest.finish();
  }

  /// If the config names a model, a warning that this run trains another.
  std::optional<etude::Notice> model_warning() const {
    if (!resolved.contains("model") || resolved.at("model").is_null()) {
      return std::nullopt;
    }
    return etude::Notice{
        .kind = etude::NoticeKind::warning,
        .message = "the config names the model " + resolved.at("model").dump() +
                   ", which etude-asr does not have: this run trains its own Conformer in that "
                   "one's place, and FunASR cannot load the weights. To train that model, run `etude-export funasr " +
                   file.string() + " model.pt2` and add ++exported_model=model.pt2. Otherwise remove `model`"};
  }

  Architecture architecture;
  etude::AugmentOptions augment;
  /// Where the config was read from.
  std::filesystem::path file;
};

}  // namespace asr
