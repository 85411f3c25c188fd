// What `etude-asr train` needs of a kind of model. train.cpp has the pipeline that calls it.
#pragma once

#include <etude/etude.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "asr/commands.hpp"
#include "asr/gpu_defaults.hpp"
#include "asr/preflight.hpp"
#include "asr/recipe.hpp"
#include "asr/run_folder.hpp"

namespace asr {

struct Loaders {
  etude::SlicedLoader<etude::SpeechBatch> train;
  std::optional<etude::Loader<etude::SpeechBatch>> valid;
  std::optional<etude::Loader<etude::SpeechBatch>> guard{};
};

/// The pipeline calls these members in their order.
class Task {
 public:
  virtual ~Task() = default;

  virtual Recipe& recipe() = 0;
  /// Throws if the config may only go on with a stored run. Such a run gets a warning.
  virtual std::optional<etude::Notice> caveat(bool /*resumes*/) const { return std::nullopt; }
  virtual ModelTraits traits() const = 0;

  virtual etude::SpeechDataset open(const std::vector<etude::CorpusSpec>& corpora,
                                    etude::SpeechDatasetOptions options) const = 0;
  /// Settles all that follows from the training data and from the checkpoint, and gives the way from utterances to a
  /// batch. The task must outlive the result.
  virtual etude::SpeechPipeline prepare(const etude::SpeechDataset& train,
                                        const std::optional<etude::CheckpointState>& resumed) = 0;
  /// Counts the unknown tokens of a data set's transcripts, and adds any other warnings about the transcripts.
  virtual UnknownTokens review(const etude::SpeechDataset& dataset, bool training,
                               std::vector<etude::Notice>& notices) = 0;

  /// A checksum of the trained weights that the model has before any `init_param`; nothing if its weights are random.
  virtual std::optional<std::string> pretrained_weights() const { return std::nullopt; }
  /// Called for each `init_param`, unless the run resumes.
  virtual etude::LoadReport load_weights(const etude::PretrainedOptions& options) = 0;
  virtual etude::ModuleView module() const = 0;
  virtual etude::Summary fit(const etude::World& world, const Loaders& data, Opening opening) = 0;
};

/// The trainer that a recipe describes, for any model.
template <class Model, class Folder>
etude::Summary run_trainer(const Model& model, Recipe& recipe, const etude::World& world, const Loaders& data,
                           Folder folder) {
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
  if (data.guard) {  // a bare metric's name means the first set's, so the guard's set never counts in the ranking
    etude::Summary summary = trainer.fit(
        data.train, std::tuple{etude::named("valid", data.valid.value()), etude::named("guard", *data.guard)},
        recipe.fit);
    if (world.rank() == 0 && summary.status != etude::Status::preempted && summary.guard_rejections > 0 &&
        summary.weights.empty()) {
      throw etude::Error("the guard has turned down all the weights in " + recipe.output_dir.string() +
                         ", so there are none to use: lower the learning rate, or raise train_conf.guard.margin");
    }
    return summary;
  }
  return data.valid ? trainer.fit(data.train, *data.valid, recipe.fit) : trainer.fit(data.train, recipe.fit);
}

}  // namespace asr
