// Policies that etude does not have, and the kit that checks them.
#include <etude/testing.hpp>

#include "policies/local_sgd.hpp"
#include "policies/single_file_checkpoints.hpp"
#include "support/ranks.hpp"

namespace testing {
namespace {

using etude::testing::CheckFailure;
using etude::testing::Trial;

/// One type for every parallel policy here, which keeps the build short.
struct OwnPolicy {
  using category = etude::ParallelCategory;

  const etude::World& world() const { return ranks; }

  etude::World ranks;
  std::function<std::unique_ptr<etude::Strategy>(const etude::ModuleView&)> make_strategy;
};

template <class Strategy>
Trial trial_of(const etude::testing::TrialOptions& options = {}) {
  return Trial(std::function([](const etude::World& world) {
                 return OwnPolicy{world, [world](const etude::ModuleView& module) {
                                    return std::make_unique<Strategy>(module, world);
                                  }};
               }),
               options);
}

TEST_CASE("etude's own parallel policies pass the kit's checks", "[ranks]") {
  const std::string name = GENERATE("ddp", "zero2", "fsdp");
  CAPTURE(name);
  const auto make = [&](const etude::World& world) { return Rank{world, json::object(), {}}.policy(name); };
  CHECK_NOTHROW(Trial(make, {.ranks = name == "zero2" ? 3 : 2, .grad_clip = 0.5}).check_all());
}

TEST_CASE("Strategy as it is trains on several ranks, and passes the kit's checks", "[ranks]") {
  CHECK_NOTHROW(trial_of<etude::Strategy>({.ranks = 3, .grad_clip = 0.5}).check_all());
}

TEST_CASE("a check that one rank could not fail is refused") {
  CHECK_THAT(refusal_of([] { trial_of<etude::Strategy>({.ranks = 1}).check_reports_dead_rank(); }),
             ContainsSubstring("at least 2"));
}

TEST_CASE("local SGD passes the checks that apply to it", "[ranks]") {
  const auto every = [](std::int64_t period) {
    return [period](const etude::World& world) { return example::LocalSgdPolicy(world, period); };
  };
  CHECK_NOTHROW(Trial(every(1), {.ranks = 3}).check_equals_one_process());
  const Trial trial(every(3), {.momentum = 0, .stop_after = 3});
  CHECK_NOTHROW(trial.check_resumes_exactly());
  CHECK_NOTHROW(trial.check_skips_nan());
  CHECK_NOTHROW(trial.check_reports_exception());
  CHECK_NOTHROW(trial.check_reports_dead_rank());
  CHECK_THROWS_AS(trial.check_equals_one_process(), CheckFailure);
}

TEST_CASE("checkpoints in a single file pass the kit's checks, sharded or not", "[ranks]") {
  const std::string name = GENERATE("ddp", "zero3");
  CAPTURE(name);
  const Trial trial([&](const etude::World& world, const fs::path& dir) {
    return std::tuple{Rank{world, json::object(), {}}.policy(name),
                      example::SingleFileCheckpointPolicy{dir / "run", 3}};
  });
  CHECK_NOTHROW(name == "ddp" ? trial.check_all() : trial.check_resumes_exactly());
}

/// As PyTorch's DDP does: each rank counts the same, however small its batches are.
struct MeanOfMeans : etude::Strategy {
  using Strategy::Strategy;

 protected:
  void all_reduce_gradients(std::span<const Tensor> gradients, const etude::AccumulationWindow& own,
                            const etude::AccumulationWindow& all) override {
    for (const Tensor& gradient : gradients) {
      gradient.mul_(own.weight.defined() ? (all.weight / own.weight).item<double>() / communicator().size() : 0);
    }
    Strategy::all_reduce_gradients(gradients, own, all);
  }
};

TEST_CASE("the kit catches a policy that ignores the sizes of the ranks' batches", "[ranks]") {
  CHECK_THAT(error_of<CheckFailure>([] { trial_of<MeanOfMeans>().check_equals_one_process(); }),
             Catch::Matchers::Matches("the weights are not those of one process on the joined batches: "
                                      "'(first|second)\\.(weight|bias)' is off by 0\\.\\d+: its element .*"));
}

/// Keeps its gradients' memory, but a NaN times 0 is a NaN.
struct ClearsByMultiplying : etude::Strategy {
  using Strategy::Strategy;

  void zero_grad() override {
    for (const auto& [name, weight] : weights()) {
      weight.mutable_grad().mul_(0);
    }
  }
};

TEST_CASE("the kit catches a policy in which a NaN outlives its update", "[ranks]") {
  const Trial trial = trial_of<ClearsByMultiplying>();
  CHECK_NOTHROW(trial.check_equals_one_process());
  CHECK_THAT(error_of<CheckFailure>([&] { trial.check_skips_nan(); }),
             ContainsSubstring("has skipped 8 updates, instead of 1"));
}

/// A rank that has no batch never makes this call.
struct ReducesInBackward : etude::Strategy {
  using Strategy::Strategy;

  void backward(const etude::BackwardPass& pass) override {
    Strategy::backward(pass);
    communicator().barrier();
  }
};

TEST_CASE("the kit catches a policy with a collective where the contract has none", "[ranks]") {
  CHECK_THAT(error_of<CheckFailure>([] { trial_of<ReducesInBackward>().check_equals_one_process(); }),
             ContainsSubstring("rank 0 failed") && ContainsSubstring("out of step"));
}

struct ForgetfulCheckpoints : example::SingleFileCheckpointPolicy {
  /// "everything", "buffers", or the name of a part.
  std::string loses;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): on purpose
  std::unique_ptr<etude::Checkpointer> make_checkpointer(etude::Run& run, etude::StateAccess state) const {
    state.capture = [capture = state.capture, loses = loses] {
      etude::RunState saved = capture();
      for (auto& [part, tensors] : saved.parts) {
        for (auto& [name, shard] : tensors) {
          if (part == loses || (name == "rows" && loses == "buffers")) {
            shard.tensor = torch::zeros_like(shard.tensor);
          }
        }
      }
      return saved;
    };
    if (loses == "everything") {
      state.restore = [](const etude::SavedState&, bool) {};
    }
    return SingleFileCheckpointPolicy::make_checkpointer(run, state);
  }
};

TEST_CASE("the kit catches a checkpoint policy that loses a part of the state, or starts afresh", "[ranks]") {
  const std::string loses = GENERATE("optimizer", "average", "buffers", "everything");
  CAPTURE(loses);
  const Trial trial(
      [&](const etude::World&, const fs::path& dir) { return ForgetfulCheckpoints{{dir / "run"}, loses}; });
  CHECK_THAT(error_of<CheckFailure>([&] { trial.check_resumes_exactly(); }),
             ContainsSubstring(loses != "everything" ? "' is off by " : "but has then made 8 more"));
}

}  // namespace
}  // namespace testing
