// What callbacks can see and do: the gradients, logged values, and several validation sets.
#include <list>
#include <sstream>

#include "support/python.hpp"
#include "support/ranks.hpp"

namespace testing {
namespace {

struct BeforeStep {
  std::function<void(etude::Run&, const etude::Gradients&)> action;
  void on_before_optimizer_step(etude::Run& run, const etude::Gradients& gradients) const { action(run, gradients); }
};

/// Depends on a whole tensor, so that a slice would not do.
void center(const Tensor& gradient) { gradient.sub_(gradient.mean(1, /*keepdim=*/true)); }

TEST_CASE("a hook sees the joined batch's gradients by name, and its changes are clipped and applied", "[ranks]") {
  const std::vector<Batch> batches = make_batches({7, 1, 3, 9, 2, 5, 4, 8, 6});
  const int ranks = GENERATE(1, 2, 4);
  const bool fp16 = ranks == 2 && GENERATE(false, true);
  const auto train = RankProgram::for_each_policy([&](const Rank& rank, const std::string& policy) -> json {
    const auto net = make_net();
    json seen;
    const BeforeStep hook{[&](etude::Run&, const etude::Gradients& gradients) {
      seen = seen.is_null() ? listed({gradients.begin(), gradients.end()}) : seen;
      center(gradients.at("first.weight"));
    }};
    etude::Trainer{net,
                   etude::Sgd{{.lr = 0.1}},
                   etude::ConstantLr{},
                   rank.policy(policy),
                   etude::AmpPolicy{{fp16 ? torch::kHalf : torch::kFloat, {.init_scale = 256}}},
                   hook}
        .fit(batches, {.max_epoch = 1, .accum_grad = 4 / ranks, .grad_clip = 0.2});
    return {seen, weights_of(net)};
  });
  const json job{{"policies", ranks == 4 ? json{"hybrid"} : json{"ddp", "zero1", "zero2", "zero3"}}};
  const auto results =
      etude::testing::run_on_ranks(ranks, [&](const etude::World& world) { return train({world, job, {}}); });
  const json truth = etude::testing::run_on_ranks(1, [&](const etude::World&) {
    const auto net = make_net();
    torch::optim::SGD optimizer(net->parameters(), 0.1);
    etude::NamedTensors first;
    for (std::size_t begin = 0; begin < batches.size(); begin += 4) {
      optimizer.zero_grad();
      net->forward(joined(std::span(batches).subspan(begin, begin == 8 ? 1 : 4))).loss.backward();
      for (const auto& weight : net->named_parameters()) {
        if (begin == 0) {
          first.emplace_back(weight.key(), weight->grad().clone());
        }
      }
      center(net->first->weight.grad());
      torch::nn::utils::clip_grad_norm_(net->parameters(), 0.2);
      optimizer.step();
    }
    return json{listed(by_name(first)), weights_of(net)};
  })[0];
  for_each_result(results, [&](const json& result) {
    CHECK(distance(result[0], truth[0]) < (fp16 ? 2e-3 : 1e-5));
    CHECK(distance(result[1], truth[1]) < (fp16 ? 2e-4 : 1e-5));
  });
}

TEST_CASE("a hook that throws on one rank ends all, and one that makes a NaN skips the update", "[ranks]") {
  const auto outcomes = etude::testing::try_on_ranks(2, [](const etude::World& world) {
    const BeforeStep hook{[&](etude::Run& run, const etude::Gradients& gradients) {
      if (run.progress().batches == 0) {
        gradients.at("second.bias").fill_(kNan);
      } else if (world.rank() == 1) {
        throw std::runtime_error(c10::str("after ", run.summary().skipped_updates, " skipped"));
      }
    }};
    etude::Trainer{make_net(),
                   etude::Sgd{},
                   etude::ConstantLr{},
                   Rank{world, json::object(), {}}.policy("zero3"),
                   etude::AmpPolicy{{torch::kFloat}},
                   hook}
        .fit(make_batches({3, 3, 3, 3}), {.max_epoch = 1});
  });
  CHECK_THAT(outcomes[0].error, ContainsSubstring("rank 1 failed") && ContainsSubstring("after 1 skipped"));
  CHECK(outcomes[1].error == "after 1 skipped");
}

TEST_CASE("a hook that clamps does not hide an overflow, and what it logs then is left out") {
  const BeforeStep hook{[](etude::Run& run, const etude::Gradients& gradients) {
    run.log("gradient", gradients.at("w"));
    gradients.at("w").nan_to_num_().clamp_(-1, 1);
  }};
  const auto dial = std::make_shared<Dial>();
  const etude::Summary summary =
      etude::Trainer{dial,
                     etude::Sgd{{.lr = 1}},
                     etude::ConstantLr{},
                     Rank{etude::World(torch::kCPU), json::object(), {}}.policy("ddp"),
                     etude::AmpPolicy{{torch::kHalf, {.init_scale = 256}}},
                     hook}
          .fit(std::vector<Reading>{{.grad = kInf}, {.grad = kNan}, {.grad = 3}}, {.max_epoch = 1});
  CHECK(summary.skipped_updates == 2);
  CHECK(dial->value() == -1);
  CHECK(summary.train.metrics.at("gradient") == 3);
}

TEST_CASE("a logged value is the mean over the calls on all ranks, in each interval and each epoch", "[ranks]") {
  const TempDir dir;
  etude::testing::run_on_ranks(2, [&](const etude::World& world) {
    SavingRig rig = Rank{world, json::object(), dir.path()}.rig("ddp", json::object(), "exp");
    int update = 0;
    rig.after = {[&](etude::Run& run) {
      run.log("tensor", torch::full({1}, (10 * world.rank()) + ++update));
      if (world.rank() == 1) {
        run.log("loss", 7);
      }
    }};
    rig.fit(make_net(), {.max_epoch = 1, .log_interval = 2}, make_batches(std::vector<std::int64_t>(10, 3)));
  });
  std::map<std::string, std::vector<double>> means;
  for (const json& row : read_rows(dir / "exp/metrics.jsonl")) {
    means[row["kind"]].push_back(row.at("tensor"));
    CHECK(row.value("loss", 0.0) != 7);
  }
  // The report of an update comes before its on_update_end.
  CHECK(means["train"] == std::vector{6.0, 7.5});
  CHECK(means["epoch"] == std::vector{8.0});
}

TEST_CASE("logging a tensor does not wait for the device, and only one number can be logged", "[device]") {
  const torch::Device device = each_device();
  const auto queued = as_on_a_gpu(device);
  const std::vector<Batch> batches = make_batches(std::vector<std::int64_t>(8, 3));
  Tensor value = torch::full({}, 2.0, device);
  const WaitCheck waits(device);
  Rig rig{.device = device, .after = {[&](etude::Run& run) {
                              waits.forbid(run.progress().batches < 7);
                              run.log("two", value);
                            }}};
  CHECK(rig.fit(make_net(), {.max_epoch = 1}, batches).train.metrics.at("two") == 2);
  CHECK_THAT(WaitCheck::found, Catch::Matchers::IsEmpty());
  rig.after = {[&](etude::Run& run) { run.log("pair", torch::ones({2})); }};
  CHECK_THAT(error_of([&] { rig.fit(make_net(), {.max_epoch = 1}, batches); }), ContainsSubstring("'pair'"));
}

/// On "near" the loss falls as the weight does, and on "far" it rises.
struct Drifting : torch::nn::Module {
  Tensor w = register_parameter("w", torch::ones({1}));
  etude::StepOutput forward(const Tensor& sign) const { return {w * sign}; }
};

struct LogsAtEnds {
  static void on_update_end(etude::Run& run) { run.log("mine", 1); }
  static void on_validation_end(etude::Run& run) {
    run.log("gap", run.validation()->metrics.at("far/loss") - run.validation()->metrics.at("near/loss"));
  }
};

struct TwoSets {
  TempDir dir;
  Recorder log;
  std::ostringstream console;

  etude::Summary fit(const std::string& metric, bool wandb = false, const std::string& second = "far") {
    const std::vector near{torch::ones({1})};
    return etude::Trainer{std::make_shared<Drifting>(),
                          etude::Sgd{{.lr = 0.125}},
                          etude::PlateauLr{{.metric = metric, .factor = 0.5, .patience = 0}},
                          on_cpu(),
                          etude::CheckpointPolicy{{.dir = dir.path(), .keep_best = 1, .criteria = {{metric}}}},
                          etude::JsonReporter{{.dir = dir.path()}},
                          etude::TensorBoardReporter{{.dir = dir.path()}},
                          etude::ConsoleReporter{{.stream = &console}},
                          etude::WandbReporter{{.dir = dir.path(),
                                                .follower = fs::path(ETUDE_SOURCE_DIR) / "examples/wandb/follow.py",
                                                .python = wandb ? python() : "",
                                                .enabled = wandb}},
                          LogsAtEnds{},
                          std::ref(log)}
        .fit(near, std::tuple{etude::named("near", near), etude::named(second, std::list{-torch::ones({1})})},
             {.max_epoch = 5, .log_interval = 1, .early_stopping = {.patience = 2, .metric = metric}});
  }
};

TEST_CASE("named validation sets are reported apart, and ranking, stopping and the scheduler can name any") {
  const std::string metric = GENERATE("loss", "near/loss", "far/loss");
  CAPTURE(metric);
  const bool far = metric == "far/loss";
  TwoSets run;
  const etude::Summary summary = run.fit(metric);
  CHECK(summary.epochs == (far ? 3 : 5));
  CHECK(summary.train.rates.front() == (far ? 0.0625 : 0.125));
  CHECK(weights_in(run.dir / "model.pt.best").front().second.item<double>() == (far ? 0.875 : 0.375));
  const std::vector<etude::Report> reports = run.log.of(etude::Span::valid);
  CHECK((reports.at(0).name == "near" && reports[0].metrics == etude::Metrics{{"loss", 0.875}}));
  CHECK((reports.at(1).name == "far" && reports[1].metrics == etude::Metrics{{"loss", -0.875}}));
  CHECK((reports.at(2).only_logged && reports[2].metrics == etude::Metrics{{"gap", -1.75}}));
  CHECK_THAT(run.console.str(), ContainsSubstring("near") && ContainsSubstring("far") && ContainsSubstring("gap") &&
                                    ContainsSubstring("mine"));
  CHECK_THAT(read_file(run.dir / "metrics.jsonl"), ContainsSubstring(R"("kind":"valid","set":"far")"));
}

TEST_CASE("a metric of no validation set, and two sets of one name, are refused") {
  CHECK_THAT(error_of([] { TwoSets().fit("fra/loss"); }),
             ContainsSubstring("'fra/loss'") && ContainsSubstring("far/loss"));
  CHECK_THAT(refusal_of([] { TwoSets().fit("loss", false, "near"); }), ContainsSubstring("is named 'near'"));
}

TEST_CASE("TensorBoard and wandb get each validation set and each logged value", "[peer]") {
  require_python("tensorboard wandb");
  TwoSets run;
  etude::testing::run_on_ranks(
      1,
      [&](const etude::World&) {
        ::setenv("WANDB_MODE", "offline", 1);
        ::setenv("WANDB_ERROR_REPORTING", "false", 1);
        ::setenv("HOME", run.dir.path().c_str(), 1);
        run.fit("near/loss", /*wandb=*/true);
      },
      120);
  const json found = run_peer("dashboards.py", "tensorboard wandb", {run.dir.path(), "epoch/mine", "far/loss"});
  CHECK(found["train"].size() == 5);
  CHECK(found["valid"].at(0) == json{1, -0.875});
  for (const char* key : {"valid/near/loss", "valid/far/loss", "valid/gap", "epoch/mine"}) {
    CAPTURE(key);
    CHECK(std::ranges::count_if(found["wandb"]["rows"], [&](const json& row) { return row.contains(key); }) == 5);
  }
}

}  // namespace
}  // namespace testing
