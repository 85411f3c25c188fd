// Two ranks that take a GPU's branches: under NCCL if ETUDE_TEST_DEVICE is cuda, and otherwise on the CPU.
#include <csignal>

#include "support/ctc.hpp"
#include "support/ranks.hpp"

namespace testing {
namespace {

const std::vector<std::string> kEveryPolicy{"ddp", "zero1", "zero2", "zero3", "fsdp", "grad_op"};

/// Two ranks give their weights on the device, and one process gives them on the host. Some batches have none.
const RankProgram kQueued(
    "queued", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
      const bool two = rank.world.size() == 2;
      const etude::detail::ScopedValue queued(etude::detail::cpu_is_asynchronous, two && rank.world.device().is_cpu());
      const etude::FitOptions options{.max_epoch = 2, .accum_grad = 4 / rank.world.size(), .grad_clip = 3};
      const auto conformer = make_ctc();
      SavingRig rig = rank.rig(policy, policy == "ddp" ? json::object() : json{{"units", {{"max_parameters", 1500}}}});
      rig.optimizer = etude::Sgd{{.lr = 0.02, .momentum = 0.9}};
      rig.fit(conformer, options, speech_loader(24, 1), speech_loader(5));

      const auto net = make_net();
      net->tamper = [&](const Batch& batch, etude::StepOutput& output) {
        const Tensor tokens = torch::ones_like(batch.y).sum() * (batch.size() == 3 ? 0 : 1);
        output.loss = output.loss * tokens / tokens;
        output.weight = two ? etude::Number(tokens) : etude::Number(tokens.item<double>());
      };
      const etude::Summary summary =
          rank.rig(policy).fit(net, options, make_batches({3, 2, 5, 3, 4, 3, 3, 6, 3, 3, 3, 3, 2}));
      return json{weights_of(conformer), weights_of(net), summary.updates, summary.skipped_updates};
    }));

TEST_CASE("on two ranks of one device each policy equals one process", "[ranks][two-ranks]") {
  const json truth = kQueued.alone();
  for_each_result(kQueued.run(2, {{"policies", kEveryPolicy}}), [&](const json& result) {
    CHECK(distance(result[0], truth[0]) < 1e-5);
    CHECK(distance(result[1], truth[1]) < 1e-6);
    CHECK(result[2] == 6);
    CHECK(result[3] == 2);
  });
}

/// Rank 1 raises the job's "signal" in the second epoch's second forward.
const RankProgram kInterrupted(
    "interrupted", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
      const auto queued = as_on_a_gpu(rank.world.device());
      SavingRig rig = rank.rig(policy, json::object(), policy);
      rig.optimizer = etude::AdamW{{.lr = 0.01}};
      rig.saving.handle_signals = true;
      const auto net = make_net({.batch_norm = true, .dropout = 0.2});
      net->tamper = [&, calls = 0](const Batch&, etude::StepOutput&) mutable {
        if (rank.number() == 1 && rig.counter.epochs_begun == 2 && ++calls == 2 && rank.job.contains("signal")) {
          std::raise(rank.job["signal"]);
        }
      };
      return json(to_string(rig.fit(net, {.max_epoch = 3}, noisy_loader(24, 3, 1), noisy_loader(9)).status));
    }));

TEST_CASE("two ranks of one device resume as if they had not stopped", "[ranks][two-ranks]") {
  const TempDir dir;
  for_each_result(kInterrupted.run(2, {{"signal", SIGTERM}}, dir / "broken"),
                  [](const json& status) { CHECK(status == "preempted"); });
  kInterrupted.run(2, json::object(), dir / "broken");
  kInterrupted.run(2, json::object(), dir / "unbroken");
  for (const std::string& policy : kPolicies) {
    CAPTURE(policy);
    check_same_run(dir / "broken" / policy, dir / "unbroken" / policy);
  }
}

TEST_CASE("when one of two ranks of one device is killed, the other names it and exits", "[ranks][two-ranks]") {
  const TempDir dir;
  const json job{{"policies", {GENERATE("ddp", "zero3")}}, {"signal", SIGKILL}};
  const json outcome = Job(kInterrupted.command(dir.path(), job), 2, /*timeout=*/30).outcome(0);
  CHECK(outcome["status"] == 1);
  CHECK_THAT(outcome.value("error", outcome.dump()),
             ContainsSubstring("rank 1 died or froze during forward, in update 6"));
}

const RankProgram kShardedValidation(
    "sharded validation", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) -> json {
      torch::manual_seed(1);
      torch::nn::Sequential model;
      for (int i = 0; i < 12; ++i) {
        model->push_back(torch::nn::Linear(4, 4));
      }
      std::ptrdiff_t most = 0;
      const auto step = [&](torch::nn::Sequential& layers, const Batch& batch) {
        const Tensor loss = torch::mse_loss(layers->forward(batch.x).sum(1, true), batch.y);
        most = std::max(most, std::ranges::count_if(layers->parameters(), [](const Tensor& weight) {
                          return weight.storage().nbytes() > 0;
                        }));
        return etude::StepOutput{loss, batch.size()};
      };
      const std::vector<Batch> batches = make_batches({3, 5, 2});
      etude::Trainer validator{etude::with_loss(model, step), etude::Sgd{}, etude::ConstantLr{}, rank.policy(policy)};
      json result{{"loss", validator.validate(batches).metrics.at("loss")}};
      result.update({{"holds three units at most", most <= 6}, {"weights", weights_of(model)}});

      // Within `fit`, the weights are sharded already.
      const AfterUpdate validate{
          [&](etude::Run&) { result["in fit"] = validator.validate(batches).metrics.at("loss"); }};
      etude::Trainer{etude::with_loss(model, step), etude::Sgd{}, etude::ConstantLr{}, rank.policy(policy), validate}
          .fit(batches, {.accum_grad = 2 / rank.world.size(), .max_update = 1});
      return result;
    }));

TEST_CASE("validate under full sharding never holds the whole model, and hands it back", "[ranks][two-ranks]") {
  const json truth = kShardedValidation.alone();
  CHECK(truth["holds three units at most"] == false);
  for_each_result(kShardedValidation.run(2, {{"unit", 20}, {"policies", {"zero3", "fsdp"}}}), [&](const json& result) {
    CHECK(result["holds three units at most"] == true);
    CHECK(result["loss"] == Approx(truth["loss"].get<double>()));
    CHECK(result["in fit"] == Approx(truth["in fit"].get<double>()));
    CHECK(result["weights"] == truth["weights"]);
  });
}

}  // namespace
}  // namespace testing
