// `etude-asr train`
#include <etude/config/yaml.hpp>
#include <etude/etude.hpp>
#include <optional>

#include "asr/commands.hpp"
#include "asr/dataset.hpp"
#include "asr/model_folder.hpp"

namespace asr {
namespace {

/// Loads the pretrained weights, unless a checkpoint is about to replace them, and freezes what is not to be trained.
std::vector<etude::Notice> prepare_model(const CtcModel& model, const Recipe& recipe) {
  const etude::CheckpointOptions& saving = recipe.checkpoints;
  std::vector<etude::Notice> notices;
  if (!saving.resume || (saving.resume_from.empty() && !etude::has_checkpoint(saving.dir))) {
    for (const etude::PretrainedOptions& options : recipe.pretrained) {
      notices.push_back(etude::load_pretrained(model, options).notice());
    }
  }
  etude::freeze(model, recipe.freeze);
  notices.push_back({.message = "the model has " + to_string(etude::summarize(model))});
  return notices;
}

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
  DataProfile profile = train_set.profile();

  torch::manual_seed(recipe.fit.seed);
  const CtcModel model(recipe.architecture.model, profile.tokens);
  etude::Trainer trainer{model,
                         std::move(recipe.optimizer),
                         std::move(recipe.scheduler),
                         etude::OneDevicePolicy{recipe.world.device()},
                         recipe.amp,
                         etude::CheckpointPolicy{recipe.checkpoints},
                         etude::JsonReporter{{.dir = recipe.output_dir}},
                         etude::ConsoleReporter{},
                         ModelFolder(recipe.output_dir, config.values, profile, prepare_model(model, recipe))};
  const etude::Summary summary =
      valid_set ? trainer.fit(train_set.for_training(profile), valid_set->for_validation(profile), recipe.fit)
                : trainer.fit(train_set.for_training(profile), recipe.fit);
  return summary.status == etude::Status::preempted ? kPreempted : 0;
}

}  // namespace asr
