// `etude-asr train`: one pipeline for every kind of model.
#include <csignal>
#include <cstdlib>
#include <etude/config/yaml.hpp>

#include "asr/console.hpp"
#include "asr/exported/task.hpp"
#include "asr/own/task.hpp"
#include "support/heap.hpp"

namespace asr {
namespace {

std::unique_ptr<Task> task_of(const TrainArguments& arguments) {
  etude::Config config = etude::load_yaml(arguments.config);
  for (const std::string& argument : arguments.overrides) {
    etude::apply_override(config, argument);
  }
  const int ranks = arguments.nproc > 1 ? arguments.nproc : 0;
  if (etude::Section(config).has("exported_model")) {
    return std::make_unique<ExportedTask>(config, ranks);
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
  for (const auto& [name, set] : {std::pair{"validation: ", &data.valid}, {"guard: ", &data.guard}}) {
    if (*set) {
      const etude::DryRun checked = etude::dry_run(**set, 0, etude::ProgressBar());
      print_lines(name + to_string(checked));
      unreadable += std::ssize(checked.unreadable);
    }
  }
  return found.batches == 0 || unreadable > recipe.fit.max_unreadable ? kBadInput : 0;
}

/// Loads each `init_param` unless the run resumes, and gives what the config names.
StartingWeights load_weights(Task& task, bool resumes, std::vector<etude::Notice>& notices) {
  const std::vector<etude::PretrainedOptions>& files = task.recipe().pretrained;
  const std::optional<std::string> pretrained = task.pretrained_weights();
  StartingWeights weights{.exported = pretrained.value_or("")};
  std::vector<etude::LoadReport> reports;
  for (const etude::PretrainedOptions& file : files) {
    weights.add(file);
    if (!resumes) {
      notices.push_back(reports.emplace_back(task.load_weights(file)).notice());
    }
  }
  std::optional<bool>& competes = task.recipe().fit.pretrained;
  competes = competes.value_or(pretrained || !files.empty());
  if (!pretrained && !reports.empty() && !files.front().ignore_init_mismatch) {
    check_loaded(reports, task.module());
  }
  return weights;
}

struct Prepared {
  Loaders data;
  Opening opening;
};

/// Opens the data, loads the weights, and checks both. A stored run goes on with any share of unknown tokens.
Prepared prepare(Task& task, const etude::World& world) {
  Recipe& recipe = task.recipe();
  const std::optional<etude::CheckpointState> resumed = recipe.take_resume_point(world);
  std::vector<etude::Notice> notices = resumed ? resumed->notices : std::vector<etude::Notice>{};
  if (const std::optional<etude::Notice> caveat = task.caveat(resumed.has_value())) {
    notices.push_back(*caveat);
  }
  std::ranges::copy(recipe.notices(), std::back_inserter(notices));
  GpuDefaults defaults(recipe, task.traits(), world, resumed);

  std::optional<etude::SpeechDataset> valid_set;
  if (recipe.valid_data_set_list) {
    valid_set = task.open({{*recipe.valid_data_set_list}}, recipe.dataset_options(/*training=*/false, resumed));
  }
  const etude::SpeechDataset train_set =
      task.open(recipe.train_corpora, recipe.dataset_options(/*training=*/true, resumed));
  if (valid_set) {
    valid_set->require_same_scale(train_set);
  }
  const etude::SpeechPipeline pipeline = defaults.padded(task.prepare(train_set, resumed));
  Loaders data{train_set.for_training(pipeline),
               valid_set ? std::optional(valid_set->for_validation(pipeline)) : std::nullopt};
  const auto review = [&](const etude::SpeechDataset& dataset, const std::string& name, bool training) {
    // In validation an unknown token only counts as an error, until the scores can no longer tell weights apart.
    const double limit = training ? recipe.max_unknown_share : std::max(recipe.max_unknown_share, 0.5);
    check_tokens(name, task.review(dataset, training, notices), resumed ? 1 : limit, notices);
    std::ranges::copy(dataset.notices(), std::back_inserter(notices));
  };
  review(train_set, recipe.data_name(/*training=*/true), /*training=*/true);
  if (valid_set) {
    review(*valid_set, recipe.data_name(/*training=*/false), /*training=*/false);
  }
  if (recipe.guard_data_set_list) {
    const etude::SpeechDataset guard_set =
        task.open({{*recipe.guard_data_set_list}}, recipe.dataset_options(/*training=*/false, {}));
    guard_set.require_same_scale(train_set);
    review(guard_set, *recipe.guard_data_set_list, /*training=*/false);
    data.guard = guard_set.for_validation(pipeline);
  }
  StartingWeights weights = load_weights(task, resumed.has_value(), notices);
  defaults.finish(task.module(), notices);
  return {std::move(data), {std::move(notices), std::move(weights)}};
}

/// Collective. Runs `work`, and gives whether any rank has refused its input there. Each refusal is printed once.
bool is_refused(const etude::World& world, const std::function<void()>& work) {
  std::string refusal;
  try {
    work();
  } catch (const etude::InputError& error) {
    refusal = etude::printable(error.what());
  }
  std::vector<nlohmann::json> all;
  const etude::Communicator ranks(world);
  try {
    all = ranks.all_gather_object(nlohmann::json::parse(json_line(refusal)));
  } catch (const etude::Error&) {
    if (!refusal.empty()) {
      throw etude::InputError(refusal);  // another rank has gone
    }
    throw;
  }
  if (!refusal.empty() && std::ranges::find(all, all[world.rank()]) - all.begin() == world.rank()) {
    print_error(refusal);
  }
  ranks.barrier();  // a launcher may end all ranks as soon as one has left
  return std::ranges::count(all, "") < world.size();
}

int train_rank(Task& task, const etude::World& world) {
  std::optional<Prepared> prepared;
  if (is_refused(world, [&] { prepared.emplace(prepare(task, world)); })) {
    return kBadInput;
  }
  if (task.recipe().no_forward_run) {
    return world.rank() == 0 ? dry_run(task.recipe(), prepared->data, prepared->opening.notices) : 0;
  }
  etude::Summary summary;
  if (is_refused(world, [&] { summary = task.fit(world, prepared->data, std::move(prepared->opening)); })) {
    return kBadInput;
  }
  return summary.status == etude::Status::preempted ? kPreempted : 0;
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
    support::trim_heap();
    return launch(arguments);
  }
  const etude::World world = etude::World::from_env(recipe.join);
  recipe.backend.apply(world.device());
  if (world.rank() == 0) {
    recipe.data.corpus.on_progress = etude::ProgressBar();
  }
  return train_rank(*task, world);
}

}  // namespace asr
