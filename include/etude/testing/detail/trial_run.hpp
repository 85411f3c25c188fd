// Builds the trainer of one Trial's run around the user's policies and callbacks.
#pragma once

#include <torch/nn/module.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "etude/checkpoint/checkpoint_policy.hpp"
#include "etude/optim/sgd.hpp"
#include "etude/optim/warmup_lr.hpp"
#include "etude/parallel/ddp_policy.hpp"
#include "etude/trainer.hpp"

namespace etude::detail {

/// Inputs and targets.
using TrialBatch = std::pair<at::Tensor, at::Tensor>;

struct TrialModel : torch::nn::Module {
  virtual StepOutput forward(const TrialBatch& batch) = 0;
};

/// Counts the updates, so that a checkpoint has a callback's state to keep.
struct TrialCallback {
  void on_update_end(Run& run) { after_update(run, ++count); }
  State save_state() const { return {.values = {{"count", count}}}; }
  void load_state(const State& state) { count = state.values.at("count"); }

  std::function<void(Run&, std::int64_t)> after_update;
  std::int64_t count = 0;
};

struct TrialRun {
  World world;
  std::filesystem::path dir;
  std::shared_ptr<TrialModel> model;
  Sgd optimizer;
  TrialCallback callback;
  std::vector<TrialBatch> batches;
  FitOptions options;
};

template <class... Parts>
Summary fit_with_parts(const TrialRun& run, Parts&... parts) {
  if constexpr (count_in<ParallelCategory, Parts...> == 0) {
    DdpPolicy parallel(run.world);
    return fit_with_parts(run, parallel, parts...);
  } else if constexpr (count_in<CheckpointCategory, Parts...> == 0) {
    CheckpointPolicy saving({.dir = run.dir});
    return fit_with_parts(run, saving, parts...);
  } else {
    return Trainer<std::shared_ptr<TrialModel>, Sgd, ConstantLr, std::reference_wrapper<Bare<Parts>>..., TrialCallback>(
               run.model, run.optimizer, ConstantLr{}, std::ref(parts)..., run.callback)
        .fit(run.batches, run.options);
  }
}

template <class Make>
Summary fit_with(const Make& make, const TrialRun& run) {
  auto made = [&] {
    if constexpr (requires { make(run.world, run.dir); }) {
      return make(run.world, run.dir);
    } else {
      return make(run.world);
    }
  }();
  if constexpr (TupleLike<decltype(made)>) {
    return std::apply([&](auto&... parts) { return fit_with_parts(run, parts...); }, made);
  } else {
    return fit_with_parts(run, made);
  }
}

}  // namespace etude::detail
