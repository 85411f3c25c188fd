// `etude-asr train`
#include <etude/config/yaml.hpp>
#include <etude/etude.hpp>
#include <optional>

#include "asr/commands.hpp"
#include "asr/dataset.hpp"

namespace asr {
namespace {

/// Fills the output folder with what decoding needs, once the trainer has accepted the run.
struct ModelFolder {
  std::filesystem::path dir;
  const etude::Config* config;
  const DataProfile* profile;

  void on_fit_begin(etude::Run& run) const {
    etude::detail::make_folder(dir);
    etude::detail::write_text(dir / "config.yaml", etude::to_yaml(config->values));
    profile->save(dir);
    std::int64_t count = 0;
    for (const auto& [name, weight] : run.module().parameters()) {
      count += weight.numel();
    }
    run.tell({.message = etude::detail::concat("training ", count, " parameters on ", run.world().device(), " into ",
                                               dir.string())});
  }

  void on_fit_end(const etude::Run& run) const { etude::save_pt(dir / "model.pt", run.module().state_dict()); }
};

}  // namespace

int train(const TrainArguments& arguments) {
  etude::Config config = etude::load_yaml(arguments.config);
  for (const std::string& argument : arguments.overrides) {
    etude::apply_override(config, argument);
  }
  Recipe recipe{etude::Section(config)};
  torch::set_num_threads(recipe.threads);

  etude::Manifest train_manifest = etude::read_manifest(recipe.train_list);
  std::optional<Dataset> valid_set;
  if (recipe.valid_list) {
    valid_set.emplace(etude::read_manifest(*recipe.valid_list), recipe);
  }
  Dataset train_set(std::move(train_manifest), recipe);
  const DataProfile profile = train_set.profile();

  torch::manual_seed(recipe.fit.seed);
  etude::Trainer trainer{CtcModel(recipe.architecture.model, profile.tokens),
                         std::move(recipe.optimizer),
                         std::move(recipe.scheduler),
                         etude::OneDevicePolicy{recipe.world.device()},
                         recipe.amp,
                         etude::JsonReporter{{.dir = recipe.output_dir}},
                         ModelFolder{recipe.output_dir, &config, &profile},
                         etude::ConsoleReporter{}};
  if (valid_set) {
    trainer.fit(train_set.for_training(profile), valid_set->for_validation(profile), recipe.fit);
  } else {
    trainer.fit(train_set.for_training(profile), recipe.fit);
  }
  return 0;
}

}  // namespace asr
