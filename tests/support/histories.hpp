// Runs whose weights tell which calls to `fit` made them, for the tests of what a run may delete.
#pragma once

#include "support/saving.hpp"

namespace testing {

/// Its buffer `path` has, for each update so far, the `id` of the call that made it. A validation batch's `loss` is the
/// number of its set, and the score is a hundred times that, plus a digit that follows from the path.
struct Traveller : torch::nn::Module {
  explicit Traveller(std::int64_t given) : id(given) {}

  etude::StepOutput forward(const Tensor& /*batch*/) const {
    path[path.count_nonzero().item<std::int64_t>()] = id;
    return {w.sum()};
  }

  etude::StepOutput validation_step(const Tensor& batch) const {
    const auto updates = path.count_nonzero().item<std::int64_t>();
    const std::int64_t digit = rising ? updates : ((7 * updates * updates) + path.sum().item<std::int64_t>()) % 10;
    return {torch::full({}, static_cast<double>((100 * batch.size(0)) + digit))};
  }

  std::int64_t id;
  bool rising = true;
  Tensor w = register_parameter("w", torch::zeros({1}));
  Tensor path = register_buffer("path", torch::zeros({256}, torch::kLong));
};

/// One call to `fit`, with one update an epoch. Unless the scores are `mixed`, the first checkpoint is the best.
struct Trip {
  etude::CheckpointOptions saving{};
  std::int64_t epochs = 1;
  std::int64_t id = 1;
  std::int64_t valid_set = 1;
  bool mixed = false;
  std::uint64_t seed = 0;
  std::int64_t patience = 0;
  /// In place of that in `saving`, so that a short run prunes.
  std::int64_t keep_latest = 1;
  AfterUpdate after{};
  etude::detail::StageProbe probe = [](std::string_view) {};

  /// Gives its notices.
  std::string run() const {
    SavingRig rig{.saving = saving, .after = after, .probe = probe};
    rig.saving.keep_latest = keep_latest;
    const auto model = std::make_shared<Traveller>(id);
    model->rising = !mixed;
    rig.fit(model, {.max_epoch = epochs, .seed = seed, .early_stopping = {.patience = patience}},
            std::vector{torch::ones({1})}, std::vector{torch::ones({valid_set})});
    return rig.log.text();
  }

  std::string error() const {
    return error_of([&] { run(); });
  }
};

/// The ids on a checkpoint's path.
inline std::vector<std::int64_t> path_in(const fs::path& checkpoint) {
  const Tensor path = etude::WeightsFile(checkpoint / "model.0.safetensors").read("path");
  return {path.data_ptr<std::int64_t>(), path.data_ptr<std::int64_t>() + path.count_nonzero().item<std::int64_t>()};
}

/// The names of the folders in a run's `checkpoints/` that have a manifest.
inline std::set<std::string> checkpoint_names(const fs::path& dir) {
  std::set<std::string> names;
  std::error_code missing;
  for (const auto& item : fs::directory_iterator(dir / "checkpoints", missing)) {
    const std::string name = item.path().filename();
    if (fs::exists(item.path() / "manifest.json") && !name.ends_with(".partial") && !name.ends_with(".pruned")) {
      names.insert(name);
    }
  }
  return names;
}

}  // namespace testing
