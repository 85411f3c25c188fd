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
      : Recipe(config, {.ranking = {"cer"}, .ranks = ranks}, /*default_pad_multiple=*/16),
        architecture(rest),
        augment(etude::options_from<etude::AugmentOptions>(rest.section("specaug_conf"))),
        file(std::move(config_file)) {
    rest.has("exported_model");
    rest.ignore({"model"});
    rest.read("recompute", architecture.model.recompute);
    read_graphed();
    architecture.model.graphed = has_whole_graph();
    dataset_rest.finish();
    rest.finish();
  }

  /// Refuses a config that names a model, since the run would train another. A stored run that began so gets a warning.
  std::optional<etude::Notice> check_model_key(bool resumes) const {
    if (!resolved.contains("model") || resolved.at("model").is_null()) {
      return std::nullopt;
    }
    const std::string problem = "the config names the model " + resolved.at("model").dump() +
                                ", which etude-asr trains only from an export: run `etude-export funasr " +
                                file.string() + " model.pt2`, and add ++exported_model=model.pt2";
    if (!resumes) {
      throw etude::InputError(problem + ". To train etude-asr's own Conformer, remove `model`");
    }
    return etude::Notice{
        .kind = etude::NoticeKind::warning,
        .message = problem + ". This run goes on with etude-asr's own Conformer, which FunASR cannot load"};
  }

  Architecture architecture;
  etude::AugmentOptions augment;
  /// Where the config was read from.
  std::filesystem::path file;
};

}  // namespace asr
