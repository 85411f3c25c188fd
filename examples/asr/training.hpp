// The trainer that a recipe describes, for any model.
#pragma once

#include <etude/etude.hpp>
#include <iostream>
#include <optional>
#include <utility>
#include <vector>

#include "asr/base_recipe.hpp"
#include "asr/commands.hpp"

namespace asr {

struct Loaders {
  etude::SlicedLoader<etude::SpeechBatch> train;
  std::optional<etude::Loader<etude::SpeechBatch>> valid;
};

/// Starts the ranks, each of which runs the same command again.
inline int launch(const TrainArguments& arguments) {
  const etude::LaunchResult result = etude::launch({.nproc = arguments.nproc, .command = arguments.command});
  if (!result.failure.empty() && result.status != kBadInput) {
    throw etude::Error(result.failure);
  }
  return result.status;
}

/// It ends as training would on what it finds.
inline int dry_run(const BaseRecipe& recipe, const Loaders& data, const std::vector<etude::Notice>& notices) {
  for (const etude::Notice& notice : notices) {
    std::cout << notice.message << '\n';
  }
  const etude::DryRun found = etude::dry_run(data.train, recipe.fit.seed);
  std::cout << "training: " << to_string(found);
  std::int64_t unreadable = std::ssize(found.unreadable);
  if (data.valid) {
    const etude::DryRun checked = etude::dry_run(*data.valid);
    std::cout << "validation: " << to_string(checked);
    unreadable += std::ssize(checked.unreadable);
  }
  return found.batches == 0 || unreadable > recipe.fit.max_unreadable ? kBadInput : 0;
}

/// `folder` is the callback that writes what goes beside the weights. It gives the exit status.
template <class Model, class Folder>
int run_trainer(const Model& model, BaseRecipe& recipe, const etude::World& world, const Loaders& data, Folder folder) {
  etude::Trainer trainer{model,
                         etude::AnyOptimizer(std::ref(recipe.optimizer)),
                         etude::AnyScheduler(std::ref(recipe.scheduler)),
                         recipe.parallel.policy_for(world),
                         recipe.amp,
                         etude::CheckpointPolicy{recipe.checkpoints},
                         etude::JsonReporter{{.dir = recipe.output_dir}},
                         etude::ConsoleReporter{},
                         etude::TensorBoardReporter{recipe.tensorboard},
                         etude::Profiler{recipe.profiler},
                         std::move(folder),
                         etude::WandbReporter{recipe.wandb}};
  const etude::Summary summary =
      data.valid ? trainer.fit(data.train, *data.valid, recipe.fit) : trainer.fit(data.train, recipe.fit);
  return summary.status == etude::Status::preempted ? kPreempted : 0;
}

}  // namespace asr
