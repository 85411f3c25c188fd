// `etude-asr train`: one pipeline for every kind of model.
#include <csignal>
#include <cstdlib>
#include <etude/config/yaml.hpp>

#include "asr/console.hpp"
#include "asr/exported/task.hpp"
#include "asr/own/task.hpp"

namespace asr {
namespace {

std::unique_ptr<Task> task_of(const TrainArguments& arguments) {
  etude::Config config = etude::load_yaml(arguments.config);
  for (const std::string& argument : arguments.overrides) {
    etude::apply_override(config, argument);
  }
  const int ranks = arguments.nproc > 1 ? arguments.nproc : 0;
  if (etude::Section(config).has("exported_model")) {
    return std::make_unique<ExportedTask>(config, arguments, ranks);
  }
  return std::make_unique<OwnTask>(config, arguments.config, ranks);
}

/// Starts the ranks, each of which runs the same command again.
int launch(const TrainArguments& arguments) {
  const etude::LaunchResult result = etude::launch({.nproc = arguments.nproc, .command = arguments.command});
  if (!result.failure.empty() && result.status != kBadInput) {
    throw etude::Error(result.failure);
  }
  return result.status;
}

/// A dry run reads each utterance once, whatever the mixture and the epochs, and fetches nothing from a mirror.
void adapt_to_dry_run(Recipe& recipe) {
  etude::EpochOptions& epochs = recipe.data.epochs;
  if (epochs.epoch_hours > 0 || epochs.epoch_updates > 0 || recipe.train_corpora.size() > 1) {
    print_lines("a dry run reads each utterance once, whatever the mixture and the length of an epoch");
    epochs = {.open_shards = epochs.open_shards, .shuffle_buffer = epochs.shuffle_buffer};
    std::ranges::for_each(recipe.train_corpora, [](etude::CorpusSpec& corpus) { corpus.weight.reset(); });
  }
  if (!std::exchange(recipe.checkpoints.mirror, {}).remote.empty()) {
    recipe.checkpoints.resume_from.clear();  // only the mirror may have that checkpoint
  }
}

/// Gives the status with which training would end on this data.
int dry_run(const Recipe& recipe, const Loaders& data, const std::vector<etude::Notice>& notices) {
  for (const etude::Notice& notice : notices) {
    print_lines(notice.message);
  }
  const etude::DryRun found = etude::dry_run(data.train, recipe.fit.seed, etude::ProgressBar());
  print_lines("training: " + to_string(found));
  std::int64_t unreadable = std::ssize(found.unreadable);
  if (data.valid) {
    const etude::DryRun checked = etude::dry_run(*data.valid, 0, etude::ProgressBar());
    print_lines("validation: " + to_string(checked));
    unreadable += std::ssize(checked.unreadable);
  }
  return found.batches == 0 || unreadable > recipe.fit.max_unreadable ? kBadInput : 0;
}

int train_rank(Task& task, const etude::World& world) {
  Recipe& recipe = task.recipe();
  const std::optional<etude::CheckpointState> resumed = etude::find_resume_point(recipe.checkpoints, world);
  std::vector<etude::Notice> notices = resumed ? resumed->notices : std::vector<etude::Notice>{};
  std::ranges::copy(recipe.notices(), std::back_inserter(notices));

  std::optional<etude::SpeechDataset> valid_set;
  if (recipe.valid_data_set_list) {
    valid_set = task.open({{*recipe.valid_data_set_list}}, recipe.dataset_options(/*training=*/false, resumed));
  }
  const etude::SpeechDataset train_set =
      task.open(recipe.train_corpora, recipe.dataset_options(/*training=*/true, resumed));
  const etude::SpeechPipeline pipeline = task.prepare(train_set, resumed);
  const Loaders data{train_set.for_training(pipeline),
                     valid_set ? std::optional(valid_set->for_validation(pipeline)) : std::nullopt};
  const auto review = [&](const etude::SpeechDataset& dataset, bool training) {
    task.review(dataset, training, notices);
    std::ranges::copy(dataset.notices(), std::back_inserter(notices));
  };
  review(train_set, /*training=*/true);
  if (valid_set) {
    review(*valid_set, /*training=*/false);
  }
  if (recipe.no_forward_run) {
    return world.rank() == 0 ? dry_run(recipe, data, notices) : 0;
  }

  for (std::size_t i = 0; i < recipe.pretrained.size() && !resumed; ++i) {
    notices.push_back(task.load_weights(recipe.pretrained[i]));
  }
  return task.fit(world, data, std::move(notices)).status == etude::Status::preempted ? kPreempted : 0;
}

}  // namespace

int train(const TrainArguments& arguments) {
  // Until the trainer takes these signals over there is nothing to save, and the job still has to be queued again.
  for (const int number : {SIGTERM, SIGUSR1}) {
    std::signal(number, [](int) { std::_Exit(kPreempted); });
  }
  std::unique_ptr<Task> task = task_of(arguments);
  Recipe& recipe = task->recipe();
  recipe.no_forward_run = recipe.no_forward_run || arguments.dry_run;
  if (recipe.no_forward_run) {
    adapt_to_dry_run(recipe);
  } else if (arguments.nproc > 1 && !etude::is_launched()) {
    task.reset();  // each rank loads its own model
    return launch(arguments);
  }
  const etude::World world = etude::World::from_env(recipe.join);
  recipe.backend.apply(world.device());
  if (world.rank() == 0) {
    recipe.data.corpus.on_progress = etude::ProgressBar();
    if (const std::optional<etude::Notice> caveat = task->caveat()) {
      etude::ConsoleReporter().on_notice(*caveat);
    }
  }
  return train_rank(*task, world);
}

}  // namespace asr
