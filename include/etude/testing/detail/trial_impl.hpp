// The definitions for etude/testing/trial.hpp.
#pragma once

#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <csignal>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "etude/testing/temp_dir.hpp"
#include "etude/testing/trial.hpp"

namespace etude {
namespace detail {

inline constexpr std::int64_t kTrialUpdates = 8;
inline constexpr double kTrialRate = 0.05;

/// How one run of a Trial differs from the others. The fault happens in the last rank's first forward.
struct TrialPlan {
  double dropout = 0;
  double ema_decay = 0;
  std::uint64_t seed = 1;
  std::int64_t stop_after = -1;
  std::function<void(StepOutput&)> fault{};
};

struct TrialNet : TrialModel {
  TrialNet(TrialPlan given, std::uint64_t seed) : plan(std::move(given)) {
    const torch::NoGradGuard no_grad;
    Rng rng(seed);
    for (const at::Tensor& weight : parameters()) {
      weight.uniform_(-0.5, 0.5, rng.generator());
    }
  }

  StepOutput forward(const TrialBatch& batch) override {
    rows.add_(batch.first.size(0));
    const at::Tensor hidden = at::dropout(first(batch.first).tanh(), plan.dropout, is_training());
    StepOutput output{.loss = at::mse_loss(second(hidden), batch.second), .weight = batch.first.size(0)};
    if (plan.fault) {
      std::exchange(plan.fault, {})(output);
    }
    return output;
  }

  TrialPlan plan;
  at::Tensor rows = register_buffer("rows", at::zeros({1}));
  torch::nn::Linear first = register_module("first", torch::nn::Linear(4, 8));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(8, 1));
};

inline std::vector<TrialBatch> trial_batches(const testing::TrialOptions& options) {
  require_option(options.ranks >= 1, "ranks", options.ranks, "at least 1");
  require_option(options.accum_grad >= 1, "accum_grad", options.accum_grad, "at least 1");
  Rng rng(0);
  std::vector<TrialBatch> batches;
  while (std::ssize(batches) <= (kTrialUpdates - 1) * options.ranks * options.accum_grad) {
    const at::Tensor x = at::randn({rng.integer(1, 9), 4}, rng.generator());
    batches.emplace_back(x, x.sum(1, /*keepdim=*/true).sin());
  }
  return batches;
}

inline NamedTensors train_in_one_process(const testing::TrialOptions& options) {
  const auto net = std::make_shared<TrialNet>(TrialPlan{}, TrialPlan{}.seed);
  torch::optim::SGD optimizer(net->parameters(), torch::optim::SGDOptions(kTrialRate).momentum(options.momentum));
  const std::vector<TrialBatch> batches = trial_batches(options);
  const std::int64_t window = options.ranks * options.accum_grad;
  for (std::int64_t begin = 0; begin < std::ssize(batches); begin += window) {
    std::vector<at::Tensor> inputs;
    std::vector<at::Tensor> targets;
    for (std::int64_t i = begin; i < std::min(begin + window, std::ssize(batches)); ++i) {
      inputs.push_back(batches[i].first);
      targets.push_back(batches[i].second);
    }
    optimizer.zero_grad();
    net->forward({at::cat(inputs), at::cat(targets)}).loss.backward();
    if (options.grad_clip > 0) {
      torch::nn::utils::clip_grad_norm_(net->parameters(), options.grad_clip);
    }
    optimizer.step();
  }
  return ModuleView(net).parameters();
}

using TrialFit = std::function<Summary(const TrialRun&)>;

/// One rank's part in a run. The ranks start from different weights, of which rank 0's count.
inline testing::RankFunction trial_function(const TrialFit& fit, const testing::TrialOptions& options,
                                            const std::filesystem::path& dir, const TrialPlan& plan) {
  return [=, batches = trial_batches(options)](const World& world) {
    const auto net = std::make_shared<TrialNet>(plan, plan.seed + world.rank());
    if (world.rank() < world.size() - 1) {
      net->plan.fault = nullptr;
    }
    nlohmann::json result{{"steps", 0}};
    const auto after_update = [&](Run& run, std::int64_t count) {
      result["count"] = count;
      result["steps"] = result["steps"].get<int>() + 1;
      if (plan.fault && result["steps"] == 1) {
        result["after_first"] = testing::pack_tensors(run.module().parameters());
      }
      if (run.updates() == plan.stop_after) {
        run.request_preemption();
      }
    };
    const Summary summary = fit({world,
                                 dir,
                                 net,
                                 Sgd{{.lr = kTrialRate, .momentum = options.momentum}},
                                 {after_update},
                                 batches,
                                 {.max_epoch = 1,
                                  .accum_grad = options.accum_grad,
                                  .grad_clip = options.grad_clip,
                                  .running_average = {.ema_decay = plan.ema_decay},
                                  .max_skipped_share = 1}});  // the checks count the skips
    result["skipped"] = summary.skipped_updates;
    result["weights"] = testing::pack_tensors(ModuleView(net).parameters());
    result["buffers"] = testing::pack_tensors(ModuleView(net).buffers());
    return result;
  };
}

/// Rank 0's result, once it is known that all ranks have the same weights.
inline nlohmann::json agreed_result(const TrialFit& fit, const testing::TrialOptions& options, const TrialPlan& plan,
                                    const testing::TempDir& dir = {}) {
  const std::vector<nlohmann::json> results =
      testing::run_on_ranks(options.ranks, trial_function(fit, options, dir.path(), plan), options.seconds);
  for (std::size_t rank = 0; rank < results.size(); ++rank) {
    testing::check_close(testing::unpack_tensors(results[rank]["weights"]),
                         testing::unpack_tensors(results[0]["weights"]), 0,
                         rank == 0 ? "the weights have NaN" : concat("rank ", rank, "'s weights are not rank 0's"));
  }
  return results[0];
}

/// In a run with this plan, each of the first `count` ranks has to fail with an error that has `text` in it.
inline void require_errors(const TrialFit& fit, const testing::TrialOptions& options, const TrialPlan& plan, int count,
                           const std::string& text, const std::string& event) {
  const testing::TempDir dir;
  const auto outcomes =
      testing::try_on_ranks(options.ranks, trial_function(fit, options, dir.path(), plan), options.seconds);
  for (int rank = 0; rank < count; ++rank) {
    if (const std::string& error = outcomes[rank].error; error.find(text) == std::string::npos) {
      throw testing::CheckFailure(concat("after ", event, ", rank ", rank, " should fail with \"", text, "\", but ",
                                         error.empty() ? "it has finished" : "its error is: " + error));
    }
  }
}

}  // namespace detail

namespace testing {

ETUDE_INLINE void Trial::check_equals_one_process() const {
  const nlohmann::json result = detail::agreed_result(fit_, options_, {});
  // In a fork too, so that this process runs no backward pass.
  const nlohmann::json expected = run_on_ranks(
      1, [&](const World&) { return pack_tensors(detail::train_in_one_process(options_)); }, options_.seconds)[0];
  check_close(unpack_tensors(result["weights"]), unpack_tensors(expected), options_.tolerance,
              "the weights are not those of one process on the joined batches");
}

ETUDE_INLINE void Trial::check_resumes_exactly() const {
  const std::int64_t stop = options_.stop_after;
  detail::require_option(stop >= 1 && stop < detail::kTrialUpdates, "stop_after", stop, "from 1 to 7");
  const nlohmann::json whole = detail::agreed_result(fit_, options_, {.dropout = 0.25, .ema_decay = 0.5});
  const TempDir dir;
  detail::agreed_result(fit_, options_, {.dropout = 0.25, .ema_decay = 0.5, .stop_after = stop}, dir);
  const nlohmann::json resumed =
      detail::agreed_result(fit_, options_, {.dropout = 0.25, .ema_decay = 0.5, .seed = 100}, dir);
  if (const std::int64_t steps = resumed["steps"]; steps != detail::kTrialUpdates - stop) {
    throw CheckFailure(detail::concat("the run was stopped after update ", stop, " of ", detail::kTrialUpdates,
                                      ", but has then made ", steps, " more: it was not resumed from there"));
  }
  check_close(unpack_tensors(resumed["weights"]), unpack_tensors(whole["weights"]), 0,
              "a resumed run has not the weights of one that was never stopped");
  check_close(unpack_tensors(resumed["buffers"]), unpack_tensors(whole["buffers"]), 0,
              "a resumed run has not the buffers of one that was never stopped");
  if (resumed["count"] != whole["count"]) {
    throw CheckFailure("a resumed run has lost the state of a callback");
  }
}

ETUDE_INLINE void Trial::check_skips_nan() const {
  const detail::TrialPlan plan{.fault = [](StepOutput& output) { output.loss = output.loss * NAN; }};
  const nlohmann::json result = detail::agreed_result(fit_, options_, plan);
  if (const std::int64_t skipped = result["skipped"]; skipped != 1) {
    throw CheckFailure(detail::concat("a NaN in one batch has skipped ", skipped, " updates, instead of 1"));
  }
  const auto untrained = std::make_shared<detail::TrialNet>(plan, plan.seed);
  check_close(unpack_tensors(result["after_first"]), ModuleView(untrained).parameters(), options_.tolerance,
              "an update with a NaN has changed the weights");
}

ETUDE_INLINE void Trial::check_reports_exception() const {
  const std::string message = "the trial's own exception";
  const detail::TrialPlan plan{.fault = [&](StepOutput&) { throw std::runtime_error(message); }};
  detail::require_errors(fit_, options_, plan, options_.ranks, message, "an exception on the last rank");
}

ETUDE_INLINE void Trial::check_reports_dead_rank() const {
  detail::require_option(options_.ranks >= 2, "ranks", options_.ranks, "at least 2, for one to outlive another");
  const int last = options_.ranks - 1;
  const detail::TrialPlan plan{.fault = [](StepOutput&) { std::raise(SIGKILL); }};
  detail::require_errors(fit_, options_, plan, last, detail::concat("rank ", last), "the death of the last rank");
}

ETUDE_INLINE void Trial::check_all() const {
  check_equals_one_process();
  check_resumes_exactly();
  check_skips_nan();
  check_reports_exception();
  if (options_.ranks > 1) {
    check_reports_dead_rank();
  }
}

}  // namespace testing
}  // namespace etude
