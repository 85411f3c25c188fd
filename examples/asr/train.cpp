// `etude-asr train`
#include <etude/config/yaml.hpp>
#include <etude/etude.hpp>
#include <fstream>
#include <optional>

#include "asr/commands.hpp"
#include "asr/dataset.hpp"
#include "asr/model_folder.hpp"

namespace asr {
namespace {

/// A head that was trained on another alphabet of the same size would fit, and give other letters.
void require_same_tokens(const etude::LoadReport& report, const Tokens& tokens) {
  namespace fs = std::filesystem;
  const std::string suffix = fs::path(report.path).extension();
  const fs::path path = fs::canonical(report.path);
  fs::path dir = fs::is_directory(path) ? path : path.parent_path();
  if (dir.parent_path().filename() == "checkpoints") {
    dir = dir.parent_path().parent_path();
  }
  const fs::path file = dir / (fs::exists(dir / ("tokens.json" + suffix)) ? "tokens.json" + suffix : "tokens.json");
  const nlohmann::json theirs = nlohmann::json::parse(std::ifstream(file), nullptr, /*allow_exceptions=*/false);
  if (std::ranges::count(report.loaded, "head.weight") > 0 && theirs.is_array() && theirs != tokens.symbols()) {
    throw etude::InputError(report.path + " was trained on other characters than these transcripts have, as " +
                            file.string() + " shows: start with a new output layer, by ++excludes=head");
  }
}

/// Loads the pretrained weights, unless a checkpoint is about to replace them, and freezes what is not to be trained.
std::vector<etude::Notice> prepare_model(const CtcModel& model, const Recipe& recipe, const Tokens& tokens) {
  const etude::CheckpointOptions& saving = recipe.checkpoints;
  std::vector<etude::Notice> notices = recipe.notices();
  if (!saving.resume || (saving.resume_from.empty() && !etude::has_checkpoint(saving.dir))) {
    for (const etude::PretrainedOptions& options : recipe.pretrained) {
      const etude::LoadReport report = etude::load_pretrained(model, options);
      require_same_tokens(report, tokens);
      notices.push_back(report.notice());
    }
  }
  etude::freeze(model, recipe.freeze);
  notices.push_back({.message = "the model has " + to_string(etude::summarize(model))});
  return notices;
}

/// It ends as training would on what it finds.
int dry_run(const Recipe& recipe, const Dataset& train, const std::optional<Dataset>& valid,
            const DataProfile& profile) {
  for (const etude::Notice& notice : recipe.notices()) {
    std::cout << notice.message << '\n';
  }
  const etude::DryRun found = etude::dry_run(train.for_training(profile), recipe.fit.seed);
  std::cout << "training: " << to_string(found);
  std::int64_t unreadable = std::ssize(found.unreadable);
  if (valid) {
    const etude::DryRun checked = etude::dry_run(valid->for_validation(profile));
    std::cout << "validation: " << to_string(checked);
    unreadable += std::ssize(checked.unreadable);
  }
  return found.batches == 0 || unreadable > recipe.fit.max_unreadable ? kBadInput : 0;
}

int launch(const TrainArguments& arguments) {
  const etude::LaunchResult result = etude::launch({.nproc = arguments.nproc, .command = arguments.command});
  if (!result.failure.empty() && result.status != kBadInput) {
    throw etude::Error(result.failure);
  }
  return result.status;
}

}  // namespace

int train(const TrainArguments& arguments) {
  etude::Config config = etude::load_yaml(arguments.config);
  for (const std::string& argument : arguments.overrides) {
    etude::apply_override(config, argument);
  }
  Recipe recipe(config, arguments.nproc > 1 ? arguments.nproc : 0);
  recipe.no_forward_run = recipe.no_forward_run || arguments.dry_run;
  if (arguments.nproc > 1 && !etude::is_launched() && !recipe.no_forward_run) {
    return launch(arguments);
  }
  const etude::World world = etude::World::from_env(recipe.join);
  recipe.backend.apply(world.device());
  if (const std::optional<etude::Notice> warning = recipe.model_warning(); warning && world.rank() == 0) {
    std::cout << "warning: " << warning->message << '\n' << std::flush;  // before the data is read, which takes long
  }

  std::optional<Dataset> valid_set;
  if (recipe.valid_data_set_list) {
    valid_set.emplace(*recipe.valid_data_set_list, 1, recipe);
  }
  const Dataset train_set(recipe.train_data_set_list.value(), recipe.data.data_split_num, recipe);
  DataProfile profile = train_set.profile();
  if (recipe.no_forward_run) {
    return world.rank() == 0 ? dry_run(recipe, train_set, valid_set, profile) : 0;
  }

  torch::manual_seed(recipe.fit.seed);
  const CtcModel model(recipe.architecture.model, profile.tokens);
  etude::Trainer trainer{model,
                         std::move(recipe.optimizer),
                         std::move(recipe.scheduler),
                         recipe.parallel.policy_for(world),
                         recipe.amp,
                         etude::CheckpointPolicy{recipe.checkpoints},
                         etude::JsonReporter{{.dir = recipe.output_dir}},
                         etude::ConsoleReporter{},
                         etude::TensorBoardReporter{recipe.tensorboard},
                         etude::Profiler{recipe.profiler},
                         ModelFolder(recipe, profile, prepare_model(model, recipe, profile.tokens)),
                         etude::WandbReporter{recipe.wandb}};
  const etude::Summary summary =
      valid_set ? trainer.fit(train_set.for_training(profile), valid_set->for_validation(profile), recipe.fit)
                : trainer.fit(train_set.for_training(profile), recipe.fit);
  return summary.status == etude::Status::preempted ? kPreempted : 0;
}

}  // namespace asr
