// What goes wrong on one rank is handled on all.
#include <thread>

#include "support/ranks.hpp"
#include "support/waiting.hpp"

namespace testing {
namespace {

void run_out_of_memory() { C10_THROW_ERROR(OutOfMemoryError, "no room"); }

/// Calls `action` when backward has passed the second layer.
void in_backward(const Net& net, const std::function<void()>& action) {
  net.first->bias.register_hook([action](const Tensor&) { action(); });
}

const RankProgram kSkips(
    "skips", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) -> json {
      std::vector<Batch> batches = make_batches({2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
      const auto net = make_net({.batch_norm = true});
      std::int64_t size = 0;
      in_backward(*net, [&] {
        if (size == 7) {
          run_out_of_memory();
        }
      });
      net->tamper = [&](const Batch& batch, etude::StepOutput& output) {
        size = batch.size();
        if (size == 5) {
          run_out_of_memory();
        }
        if (size == 9) {  // two frames cannot spell five labels
          const Tensor scores = net->predict(batch.x).slice(0, 0, 6).view({2, 1, 3}).log_softmax(2);
          output.loss = torch::ctc_loss(scores, torch::tensor({{1, 2, 1, 2, 1}}, batch.x.device()), {2}, {5});
        }
      };
      if (rank.job.value("without", false)) {
        batches.erase(batches.begin() + 2, batches.begin() + 8);
      }
      SavingRig rig = rank.rig(policy);
      const etude::Summary summary =
          rig.fit(net, {.max_epoch = 1, .accum_grad = 2 / rank.world.size(), .max_skipped_share = 0.6}, batches);
      net->tamper = {};
      return {{"weights", weights_of(net)},
              {"counts", {summary.updates, summary.skipped_updates, summary.utterances}},
              {"log", read_file(rig.saving.dir / "metrics.jsonl")}};
    }));

TEST_CASE("one rank's lack of memory or infinite loss skips that update on all, and is logged", "[ranks]") {
  const json truth = kSkips.alone({{"without", true}});
  for_each_result(kSkips.run(2), [&](const json& result) {
    CHECK(distance(result["weights"], truth["weights"]) < 1e-6);
    CHECK(result["counts"] == json{2, 3, 26});
    CHECK_THAT(result["log"],
               ContainsSubstring("on rank 1, batch 4 ran out of memory") &&
                   ContainsSubstring("on rank 1, batch 6 ran out of memory") && ContainsSubstring("the loss is inf") &&
                   ContainsSubstring("rank 1: batch 4 (u9, u10") && ContainsSubstring("of shapes [5, 4]"));
  });
}

const RankProgram kOverflow("overflow", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
                              json scales;
                              SavingRig rig = rank.rig(policy);
                              rig.amp = {torch::kHalf, {.init_scale = 1024, .growth_interval = 2}};
                              rig.after = {[&](etude::Run& run) { scales.push_back(run.last_update().loss_scale); }};
                              std::vector<Reading> data(10);
                              data[3].grad = kInf;
                              rig.fit(std::make_shared<Dial>(), {.max_epoch = 1}, data);
                              return scales;
                            }));

TEST_CASE("the loss scale is one for all ranks, also where only one holds the gradient that overflowed", "[ranks]") {
  for_each_result(kOverflow.run(2), [](const json& scales) { CHECK(scales == json{1024, 1024, 512, 512, 1024}); });
}

/// Three epochs, in which `fault` is called once on rank `culprit`, at the named place.
json train_with_fault(const Rank& rank, const std::string& policy, const std::string& place, int culprit,
                      const std::function<void()>& fault, const std::shared_ptr<Net>& net,
                      const std::string& folder = "") {
  SavingRig rig = rank.rig(policy, json::object(), folder);
  rig.optimizer = etude::AdamW{{.lr = 0.01}};
  const auto at = [&](const std::string& here) {
    if (here == place && rank.number() == culprit && rig.counter.epochs_begun == 2) {
      fault();
    }
  };
  in_backward(*net, [&] { at("backward"); });
  net->tamper = [&](const Batch&, etude::StepOutput&) { at(net->is_training() ? "forward" : "validation"); };
  rig.after = {[&](etude::Run&) { at("callback"); }};
  rig.counter.on_save = [&] { at("save"); };
  rig.fit(net, {.max_epoch = 3, .accum_grad = 2}, noisy_loader(42, 3, 2), noisy_loader(9));
  return weights_of(net);
}

const RankProgram kThrows("throws", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
                            json errors;
                            for (const std::string place : {"forward", "backward", "validation", "callback", "save"}) {
                              const auto net = make_net();
                              errors[place] = error_of<std::exception>([&] {
                                train_with_fault(
                                    rank, policy, place, place == "save" ? 0 : 1,
                                    [] { throw std::logic_error("my own words"); }, net);
                              });
                              errors["weights"].push_back(weights_of(net));
                            }
                            return errors;
                          }));

TEST_CASE("an exception on one rank is thrown on all, and leaves whole modules and a usable world", "[ranks]") {
  const std::vector<json> ranks = kThrows.run(3);
  for (const std::string& policy : kPolicies) {
    CAPTURE(policy);
    for (const std::string place : {"forward", "backward", "validation", "callback", "save"}) {
      CHECK(ranks[place == "save" ? 0 : 1][policy][place] == "my own words");
      CHECK_THAT(ranks[2][policy][place], ContainsSubstring(place == "save" ? "rank 0 failed" : "rank 1 failed") &&
                                              ContainsSubstring(place) && ContainsSubstring("my own words"));
    }
    for (std::size_t i = 0; i < 5; ++i) {
      CHECK(distance(ranks[2][policy]["weights"][i], ranks[0]["ddp"]["weights"][i]) < 1e-5);
    }
  }
}

TEST_CASE("a loss that reaches no parameter fails a rank without a batch too, and leaves whole modules", "[ranks]") {
  const TempDir dir;
  const auto ranks = etude::testing::run_on_ranks(2, [&](const etude::World& world) {
    const auto net = make_net();
    net->tamper = [](const Batch&, etude::StepOutput& out) { out.loss = torch::ones({}, torch::requires_grad()); };
    SavingRig rig = Rank{world, json::object(), dir.path()}.rig("zero3");
    const std::string error = error_of([&] { rig.fit(net, {.max_epoch = 1}, make_batches({2})); });
    return json{error, weights_of(net)};
  });
  for (const json& seen : ranks) {
    CHECK_THAT(seen[0], ContainsSubstring("gave no parameter"));
    CHECK(distance(seen[1], weights_of(make_net())) == 0);
  }
}

const RankProgram kLost("lost", [](const Rank& rank) {
  const auto fault = [&] {
    if (rank.job["signal"] == 0) {
      stall_until_killed();
    } else {
      std::raise(rank.job["signal"]);
    }
  };
  return train_with_fault(rank, rank.job["policy"], rank.job.value("place", ""), rank.job.value("culprit", -1), fault,
                          make_net({.batch_norm = true, .dropout = 0.2}), "exp");
});

/// The run that each broken run under this policy has to equal. It is made once.
struct UnbrokenRun {
  explicit UnbrokenRun(const std::string& policy) : results(kLost.run(3, {{"policy", policy}}, dir / "unbroken")) {}

  TempDir dir;
  std::vector<json> results;
};

void check_loss_of_a_rank(const std::string& policy, const std::string& place, int culprit, int signal,
                          bool first_serves, const std::string& expected) {
  CAPTURE(policy, place, signal);
  const TempDir dir;
  {
    const json job{{"policy", policy}, {"place", place}, {"culprit", culprit}, {"signal", signal}};
    Job ranks(kLost.command(dir / "broken", job), 3, /*timeout=*/signal == SIGKILL ? 60 : 5, first_serves);
    for (const int survivor : {(culprit + 1) % 3, (culprit + 2) % 3}) {
      const json outcome = ChildProgram::outcome(ranks[survivor], 40);
      CHECK(outcome["status"] == 1);
      CHECK_THAT(outcome.value("error", outcome.dump()), ContainsSubstring(expected));
    }
  }
  static std::map<std::string, UnbrokenRun> unbroken_runs;
  const UnbrokenRun& unbroken = unbroken_runs.try_emplace(policy, policy).first->second;
  CHECK(kLost.run(3, {{"policy", policy}}, dir / "broken") == unbroken.results);
  check_same_run(dir / "broken/exp", unbroken.dir / "unbroken/exp");
}

TEST_CASE("killing one of 3 ranks ends the others, who name it, and the restart equals an unbroken run", "[ranks]") {
  check_loss_of_a_rank("ddp", "forward", 1, SIGKILL, false, "rank 1 died or froze during forward, in update 4");
  check_loss_of_a_rank("ddp", "backward", 2, SIGKILL, true, "rank 2 died or froze during backward");
  check_loss_of_a_rank("ddp", "validation", 1, SIGKILL, false, "rank 1 died or froze during validation");
  check_loss_of_a_rank("ddp", "save", 0, SIGKILL, false, "rank 0 died or froze during the save");
  check_loss_of_a_rank("zero3", "backward", 0, SIGKILL, true, "rank 0, which serves the ranks' store, died");
}

TEST_CASE("freezing one of 3 ranks in training ends the others within the time-out", "[ranks]") {
  check_loss_of_a_rank("ddp", "forward", 2, SIGSTOP, false, "rank 2 died or froze during forward");
  check_loss_of_a_rank("ddp", "backward", 0, SIGSTOP, true, "rank 0, which serves the ranks' store, died or froze");
  check_loss_of_a_rank("zero3", "forward", 1, 0, false, "rank 1 stalled during forward");
}

TEST_CASE("freezing one of 3 ranks in validation or in a save ends the others within the time-out", "[ranks]") {
  check_loss_of_a_rank("ddp", "validation", 1, SIGSTOP, true, "rank 1 died or froze during validation");
  check_loss_of_a_rank("ddp", "save", 0, SIGSTOP, false, "rank 0 died or froze during the save");
}

const RankProgram kUnlike("unlike", [](const Rank& rank) {
  const bool odd = rank.number() == 1;
  const auto refusal = [&](SavingRig rig, const NetOptions& shape, const etude::FitOptions& options,
                           std::int64_t utterances) {
    return refusal_of([&] { rig.fit(make_net(shape), options, noisy_loader(utterances)); });
  };
  SavingRig faster = rank.rig("ddp");
  faster.optimizer = etude::Sgd{{.lr = odd ? 0.5 : 0.25}};
  return json{refusal(rank.rig("ddp"), {.batch_norm = odd}, {}, 9),
              refusal(rank.rig("ddp"), {}, {.max_epoch = odd ? 2 : 1}, 9),
              refusal(rank.rig("ddp"), {}, {}, odd ? 8 : 9),
              refusal(std::move(faster), {}, {}, 9),
              refusal(rank.rig(odd ? "zero2" : "ddp"), {}, {}, 9),
              refusal(rank.rig("ddp", json::object(), odd ? "here" : "there"), {}, {}, 9)};
});

TEST_CASE("ranks with another model, other options, other data or another folder are refused at the start", "[ranks]") {
  for (const json& refusals : kUnlike.run(2)) {
    CHECK_THAT(refusals[0], ContainsSubstring("'norm.bias' is absent on rank 0 and Float[8] on rank 1"));
    CHECK_THAT(refusals[1], ContainsSubstring("max_epoch is 1 on rank 0 and 2 on rank 1"));
    CHECK_THAT(refusals[2], ContainsSubstring("the training data's utterances is 9"));
    CHECK_THAT(refusals[3], ContainsSubstring("the learning rate is 0.25"));
    CHECK_THAT(refusals[4], ContainsSubstring("stage is 0 on rank 0 and 2 on rank 1"));
    CHECK_THAT(refusals[5], ContainsSubstring("a file system that their machines share"));
  }
}

const RankProgram kRequests("requests", [](const Rank& rank) {
  SavingRig rig = rank.rig("ddp");
  rig.after = {[&](etude::Run& run) {
    run.tell({.kind = etude::NoticeKind::warning, .message = "from all"});
    if (rank.number() == 1 && run.updates() == 2) {
      run.tell({.kind = etude::NoticeKind::warning, .message = "from one"});
      run.request_stop();
    }
  }};
  const etude::Summary summary = rig.fit(make_net(), {}, noisy_loader(30));
  return json{to_string(summary.status), summary.updates, rig.warnings(), rig.log.reports.size()};
});

TEST_CASE("a request to stop on one rank applies to all, and only rank 0 reports", "[ranks]") {
  const std::vector<json> ranks = kRequests.run(2);
  CHECK(ranks[0] == json{"early_stopped", 2, "from all\nfrom all\nrank 1: from one\n", 1});
  CHECK(ranks[1] == json{"early_stopped", 2, "", 0});
}

}  // namespace
}  // namespace testing
