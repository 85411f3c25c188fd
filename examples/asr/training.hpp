// The trainer that a recipe describes, for any model.
#pragma once

#include <etude/etude.hpp>
#include <fstream>
#include <functional>
#include <iostream>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "asr/base_recipe.hpp"
#include "asr/commands.hpp"
#include "asr/console.hpp"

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

/// Whether the checkpoint that the run would resume has its batches from manifests that were held in memory.
inline bool began_without_index(const etude::CheckpointOptions& saving, const etude::World& world) {
  namespace fs = std::filesystem;
  bool without = false;
  if (world.rank() == 0 && saving.resume) {
    const fs::path from = etude::has_checkpoint(saving.dir) ? saving.dir : saving.resume_from;
    std::set<fs::path, std::greater<>> folders{from};
    std::error_code code;
    for (const auto& item : fs::directory_iterator(from / "checkpoints", code)) {
      folders.insert(item.path());
    }
    for (const fs::path& folder : from.empty() ? decltype(folders){} : folders) {
      const auto state =
          nlohmann::json::parse(std::ifstream(folder / "state.json"), nullptr, /*allow_exceptions=*/false);
      if (const nlohmann::json::json_pointer data("/identity/data"); state.is_object() && state.contains(data)) {
        without = state.at(data).dump().find("'s corpus 1") == std::string::npos;
        break;
      }
    }
  }
  return etude::Communicator(world).broadcast_object(without);
}

/// Settles how the data is read, and calls `train`. A run that began with a large manifest in memory goes on so, since
/// an index gives another order. A dry run reads each utterance once, whatever the mixture and the epochs.
inline int with_data_options(BaseRecipe& recipe, const etude::World& world, const std::function<int()>& train) {
  etude::DataOptions& data = recipe.data;
  if (world.rank() == 0) {
    data.corpus.on_progress = etude::ProgressBar();
  }
  if (recipe.no_forward_run &&
      (data.epochs.epoch_hours > 0 || data.epochs.epoch_updates > 0 || recipe.train_corpora.size() > 1)) {
    print_lines("a dry run reads each utterance once, whatever the mixture and the length of an epoch");
    data.index_above_mb = 0;
    data.epochs = {.open_shards = data.epochs.open_shards, .shuffle_buffer = data.epochs.shuffle_buffer};
    std::ranges::for_each(recipe.train_corpora, [](etude::CorpusSpec& corpus) { corpus.weight.reset(); });
  }
  const auto keep_in_memory = [&] {
    const bool keep =
        data.index_above_mb > 0 && std::isfinite(data.index_above_mb) && began_without_index(recipe.checkpoints, world);
    data.index_above_mb = keep ? std::numeric_limits<double>::infinity() : data.index_above_mb;
    return keep;
  };
  keep_in_memory();
  try {
    return train();
  } catch (const etude::InputError& error) {
    // The trainer may have just fetched such a run from the mirror, and refused the index's order for it.
    if (recipe.checkpoints.mirror.remote.empty() || !std::string_view(error.what()).starts_with("cannot resume") ||
        !keep_in_memory()) {
      throw;
    }
    return train();
  }
}

/// It ends as training would on what it finds.
inline int dry_run(const BaseRecipe& recipe, const Loaders& data, const std::vector<etude::Notice>& notices) {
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

/// `folder` is the callback that writes what goes beside the weights. It gives the exit status.
template <class Model, class Folder>
int run_trainer(const Model& model, BaseRecipe& recipe, const etude::World& world, const Loaders& data, Folder folder) {
  etude::Trainer trainer{model,
                         etude::AnyOptimizer(std::ref(recipe.optimizer)),
                         etude::AnyScheduler(std::ref(recipe.scheduler)),
                         recipe.parallel.policy_for(world),
                         recipe.amp,
                         recipe.kernels,
                         etude::CheckpointPolicy{recipe.checkpoints},
                         etude::JsonReporter{{.dir = recipe.output_dir}},
                         etude::ConsoleReporter{recipe.console},
                         etude::TensorBoardReporter{recipe.tensorboard},
                         etude::Profiler{recipe.profiler},
                         std::move(folder),
                         etude::WandbReporter{recipe.wandb}};
  const etude::Summary summary =
      data.valid ? trainer.fit(data.train, *data.valid, recipe.fit) : trainer.fit(data.train, recipe.fit);
  return summary.status == etude::Status::preempted ? kPreempted : 0;
}

}  // namespace asr
