// Checkpoints of several ranks.
#include "etude/checkpoint/detail/reader.hpp"
#include "etude/checkpoint/detail/recovery.hpp"
#include "support/ranks.hpp"

namespace testing {
namespace {

/// Each of the job's "runs" trains in its folder until it is preempted at `stop`, or for three epochs.
const RankProgram kRuns("runs", [](const Rank& rank) {
  json results;
  for (const json& run : rank.job["runs"]) {
    const std::string precision = run.value("precision", "fp32");
    SavingRig rig =
        rank.rig(run["policy"], {{"working_dtype", run.value("lowered", false) ? precision : "fp32"}}, run["folder"]);
    rig.optimizer = run.value("stock", false) ? etude::AnyOptimizer(etude::stock<torch::optim::RMSprop>(1e-3))
                                              : etude::AnyOptimizer(etude::AdamW{{.lr = 0.01}});
    rig.amp = json{{"dtype", precision}, {"scaler", {{"init_scale", 64}, {"growth_interval", 2}}}};
    rig.saving.handle_signals = true;
    rig.after = {[&](etude::Run& now) {
      if (rank.number() == rank.world.size() - 1 && now.updates() == run.value("stop", -1)) {
        std::raise(SIGTERM);
      }
    }};
    const auto net = make_net({.batch_norm = run.value("batch_norm", false), .dropout = 0.2});
    const etude::FitOptions options{.max_epoch = 3,
                                    .accum_grad = 6 / rank.world.size(),
                                    .grad_clip = 0.5,
                                    .log_interval = 2,
                                    .running_average = {.ema_decay = run.value("ema", 0.0)}};
    const etude::Summary summary =
        run.value("own", false)
            ? rig.fit(net, options, etude::per_rank(noisy_loader(24 + (12 * rank.number()), 3, 2)), noisy_loader(9))
            : rig.fit(net, options, noisy_loader(45, 3, 2), noisy_loader(9));
    results.push_back({to_string(summary.status), summary.updates, net->first->weight.scalar_type() == torch::kFloat});
  }
  return results;
});

TEST_CASE("under each policy and precision, a signal to one rank saves on all, and the restart is exact", "[ranks]") {
  const int ranks = GENERATE(2, 3);
  json unbroken;
  for (const std::string& policy : kPolicies) {
    for (const json& variant : json::parse(R"([{"ema": 0.5}, {"own": true, "stock": true}, {"precision": "bf16"},
        {"precision": "bf16", "lowered": true}, {"precision": "fp16", "lowered": true}])")) {
      unbroken.push_back(variant);
      unbroken.back().update({{"policy", policy}, {"batch_norm", true}});
      unbroken.back()["folder"] = policy + "-" + std::to_string(unbroken.size());
    }
  }
  const TempDir dir;
  kRuns.run(ranks, {{"runs", unbroken}}, dir / "unbroken");
  for (const int stop : {3, 5}) {  // at an epoch's end, and within one
    json broken = unbroken;
    for (json& run : broken) {
      run["stop"] = stop;
    }
    for (const json& results : kRuns.run(ranks, {{"runs", broken}}, dir / "broken")) {
      CHECK(results == json(broken.size(), json{"preempted", stop, true}));
    }
  }
  kRuns.run(ranks, {{"runs", unbroken}}, dir / "broken");
  for (std::size_t i = 0; i < unbroken.size(); ++i) {
    const std::string folder = unbroken[i]["folder"];
    CAPTURE(unbroken[i]);
    check_same_run(dir / "broken" / folder, dir / "unbroken" / folder);
    // Against DdpPolicy at the same precision. A bias before BatchNorm has only noise for a gradient.
    const auto last = [&](const std::string& run) {
      return etude::WeightsFile(dir / "unbroken" / run / "model.pt").read("second.weight");
    };
    CHECK((last(folder) - last(unbroken[i % 5]["folder"])).abs().max().item<double>() < (i % 5 < 2 ? 1e-4 : 5e-3));
  }
}

TEST_CASE("a run saved under each policy resumes under each other, on another number of ranks", "[ranks]") {
  const std::vector<std::string> policies{"ddp", "zero1", "zero2", "zero3", "fsdp", "hybrid"};
  json first;
  std::map<int, json> second;
  for (const std::string& from : policies) {
    for (const std::string& to : policies) {
      const int ranks = to == "hybrid" ? 6 : 1 + (2 * static_cast<int>(first.size() % 2 != first.size() / 6 % 2));
      first.push_back({{"policy", from}, {"folder", from + to}, {"stop", 4}});
      second[ranks].push_back({{"policy", to}, {"folder", from + to}});
    }
  }
  const TempDir dir;
  kRuns.alone({{"runs", {{{"policy", "ddp"}, {"folder", "truth"}}}}}, dir.path());
  kRuns.run(2, {{"runs", first}}, dir.path());
  const auto moments = [&](const std::string& run) {
    const etude::detail::CheckpointReader saved(etude::detail::newest_in(dir / run));
    etude::NamedTensors all;
    for (const auto& [name, shape] : saved.shapes("optimizer")) {
      all.emplace_back(name, saved.read("optimizer", name));
    }
    return all;
  };
  for (const auto& [ranks, runs] : second) {
    kRuns.run(ranks, {{"runs", runs}}, dir.path());
    for (const json& run : runs) {
      CAPTURE(run, ranks);
      CHECK(gap(weights_in(dir / run["folder"] / "model.pt"), weights_in(dir / "truth/model.pt")) < 1e-5);
      CHECK(gap(moments(run["folder"]), moments("truth")) < 1e-5);
      CHECK(json::parse(read_file(dir / run["folder"] / "summary.json"))["utterances"] == 135);
    }
  }
}

struct Seven : torch::nn::Module {
  Tensor w = register_parameter("w", torch::arange(7.0));
  Tensor more = register_parameter("more", torch::ones({37}));
  etude::StepOutput forward(const Reading& reading) const {
    return {(w.square().sum() + more.pow(3).sum()) * reading.grad};
  }
};

const RankProgram kSeven("seven", [](const Rank& rank) {
  SavingRig rig = rank.rig("zero3", json::object(), "exp");
  rig.optimizer = etude::Adam{};
  rig.saving.resume_from = rank.job.value("from", "");
  rig.after = preempt_at(rank.job["stop"]);
  const std::vector<Reading> data{{.grad = 1}, {.grad = 2}, {.grad = 3}, {.grad = 4}, {.grad = 5}, {.grad = 6}};
  rig.fit(std::make_shared<Seven>(), {.max_epoch = rank.job["stop"], .accum_grad = 6 / rank.world.size()}, data);
  const etude::detail::CheckpointReader saved(etude::detail::newest_in(rig.saving.dir));
  return listed({{"", saved.read("optimizer", "w/exp_avg")},
                 {"", saved.read("optimizer", "more/exp_avg_sq")},
                 {"", saved.read("model", "w")}});
});

TEST_CASE("moments that 2 ranks saved in slices are identical on 1 and on 3, and the next step is equal", "[ranks]") {
  const TempDir dir;
  const json saved = kSeven.run(2, {{"stop", 2}}, dir / "two")[0];
  CHECK(fs::exists(etude::detail::newest_in(dir / "two/exp") / "optimizer.1.safetensors"));
  const json next = kSeven.run(2, {{"stop", 3}})[0];
  for (const int ranks : {1, 3}) {
    CHECK(kSeven.run(ranks, {{"stop", 2}, {"from", dir / "two/exp"}})[0] == saved);
    CHECK(distance(kSeven.run(ranks, {{"stop", 3}, {"from", dir / "two/exp"}})[0], next) < 1e-6);
  }
}

const RankProgram kPruning(
    "pruning", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
      SavingRig rig = rank.rig(policy, json::object(), policy);
      rig.saving.keep_best = rig.saving.keep_latest = 1;
      rig.optimizer = etude::Sgd{{.lr = 1.5}};  // so that the loss ends far from its best
      return rig.fit(make_net(), {.max_epoch = 20, .max_loss_growth = 0}, noisy_loader(12), noisy_loader(4)).updates;
    }));

TEST_CASE("4 ranks that save 20 times and keep 1 leave only the best and the latest", "[ranks]") {
  const TempDir dir;
  kPruning.run(4, {{"policies", {"ddp", "zero3"}}}, dir.path());
  for (const std::string policy : {"ddp", "zero3"}) {
    const std::vector<std::int64_t> saved = saved_updates(dir / policy);
    CHECK(saved.size() == 2);
    CHECK(saved.back() == 20);
    CHECK(std::ranges::count_if(fs::directory_iterator(dir / policy / "checkpoints"),
                                [](auto& item) { return item.is_directory(); }) == 2);
  }
}

const RankProgram kFullDisk("full disk", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
                              const auto train = [&](std::int64_t epochs, int failures) {
                                SavingRig rig = rank.rig(policy, json::object(), policy);
                                rig.probe = [&](std::string_view stage) {
                                  if (stage == "write" && rank.number() == (policy == "ddp" ? 0 : 1) &&
                                      failures-- > 0) {
                                    etude::detail::fail_to("write", "the disk", ENOSPC);
                                  }
                                };
                                return error_of([&] { rig.fit(make_net(), {.max_epoch = epochs}, noisy_loader(12)); });
                              };
                              return json{train(1, 1), train(3, 1000),
                                          etude::inspect_checkpoints(rank.dir / policy).back().epochs,
                                          etude::Communicator(rank.world).all_reduce_and(true), train(3, 0)};
                            }));

TEST_CASE("a write that keeps failing on one rank is an error on all, and the old checkpoint still loads", "[ranks]") {
  for (const json& rank : kFullDisk.run(2, {{"policies", {"ddp", "zero2"}}})) {
    for (const json& result : rank) {
      CHECK(result[0] == "(no error)");
      CHECK_THAT(result[1], ContainsSubstring("No space left on device") && ContainsSubstring("untouched"));
      CHECK(result[2] == 1);
      CHECK(result[4] == "(no error)");
    }
  }
}

TEST_CASE("a checkpoint that has lost one rank's shard is passed over", "[ranks]") {
  const TempDir dir;
  const json run{{"policy", "zero3"}, {"folder", "exp"}};
  json stopped = run;
  stopped["stop"] = 7;
  kRuns.run(2, {{"runs", {run}}}, dir / "unbroken");
  kRuns.run(2, {{"runs", {stopped}}}, dir / "broken");
  fs::remove(etude::detail::newest_in(dir / "broken/exp") / "optimizer.1.safetensors");
  kRuns.run(2, {{"runs", {run}}}, dir / "broken");
  CHECK_THAT(read_file(dir / "broken/exp/metrics.jsonl"), ContainsSubstring("optimizer.1.safetensors is missing"));
  CHECK(gap(weights_in(dir / "broken/exp/model.pt"), weights_in(dir / "unbroken/exp/model.pt")) == 0);
}

}  // namespace
}  // namespace testing
