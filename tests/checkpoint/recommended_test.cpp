// Which weights a run hands on, and which runs fail.
#include <torch/csrc/jit/api/module.h>

#include "support/ranks.hpp"
#include "support/waiting.hpp"

namespace testing {
namespace {

/// Each update adds 1 to the weight, and the validation loss is the weight's distance from the goal.
struct Walker : Dial {
  explicit Walker(double given) : goal(given) {}
  etude::StepOutput validation_step(const Reading& /*batch*/) const {
    const double distance = value() >= broken_from ? kNan : std::abs(value() - goal);
    return {.loss = torch::full({}, distance), .stats = {{"errors", 1 / (1 + value())}}};
  }
  double goal;
  double broken_from = kInf;
  Tensor table = register_buffer("table", torch::zeros({1}));
};

struct Walk {
  etude::CheckpointOptions saving{};
  double goal = 0;
  etude::FitOptions options{.max_epoch = 4};
  bool loads = false;
  double broken_from = kInf;
  std::vector<Reading> data{{.grad = -1}};
  AfterUpdate after{};
  Recorder log{};

  etude::Summary run() {
    const auto model = std::make_shared<Walker>(goal);
    model->broken_from = broken_from;
    if (loads) {
      const TempDir base;
      etude::save_pt(base / "base.pt", {{"w", torch::zeros({1})}});
      etude::load_pretrained(model, {.path = base / "base.pt"});
    }
    log = {};
    return etude::Trainer{model,    etude::Sgd{{.lr = 1}}, etude::ConstantLr{}, etude::CheckpointPolicy{saving},
                          on_cpu(), std::ref(after),       std::ref(log)}
        .fit(data, std::vector<Reading>(1), options);
  }
  std::string error() {
    return error_of([&] { run(); });
  }
  double weight(const std::string& file) const {
    return etude::WeightsFile(saving.dir / file).read("w").item<double>();
  }

  std::vector<bool> new_bests() const {
    std::vector<bool> marks;
    for (const etude::Report& report : log.of(etude::Span::valid)) {
      marks.push_back(report.best.value().is_new);
    }
    return marks;
  }
};

TEST_CASE("the average is validated, and recommended only if it beats the best checkpoint") {
  const auto [goal, file, weight] = GENERATE(table<double, std::string, double>(
      {{2.4, "model.pt.avg4", 2.5}, {4, "model.pt.best", 4}, {2.25, "model.pt.best", 2}}));
  const TempDir dir;
  Walk walk{.saving = {.dir = dir / "run", .average_best = 4}, .goal = goal};
  for (const char* time : {"first", "on the finished run"}) {
    CAPTURE(goal, time);
    CHECK(walk.run().weights == dir / "run" / file);
    CHECK(walk.weight("model.pt.recommended") == weight);
    CHECK(walk.weight("model.pt") == 4);
    CHECK(etude::recommended_weights(dir / "run") == dir / "run" / file);
    CHECK_THAT(walk.log.text(), ContainsSubstring("so " + file + " is recommended") && !ContainsSubstring("warning"));
  }
  CHECK(!fs::exists(dir / "run/model.pt.initial"));
  fs::copy(dir / "run", dir / "copy");
  CHECK(etude::recommended_weights(dir / "copy") == dir / "copy" / file);
  fs::remove(dir / "copy/model.pt.recommended");
  CHECK(etude::recommended_weights(dir / "copy") == dir / "copy/model.pt.best");
}

TEST_CASE("pretrained weights that nothing beats are handed on, also after a resume or a branch") {
  const TempDir dir;
  Walk walk{.saving = {.dir = dir / "run", .average_best = 2}, .goal = 0.5, .loads = true, .after = preempt_at(3)};
  walk.data.push_back({.grad = 0});
  CHECK(walk.run().weights == dir / "run/model.pt.initial");
  CHECK(walk.new_bests() == std::vector{false});  // a tie
  CHECK(walk.weight("model.pt.recommended") == 0);
  walk.loads = false;
  walk.after = {};
  const std::string how = GENERATE("resume", "branch", "branch into a new folder");
  const bool ranks_afresh = how == "branch into a new folder";
  walk.saving.dir = dir / (ranks_afresh ? "new" : "run");
  walk.saving.resume_from = how == "resume" ? "" : dir / "run/checkpoints/000001-update-2";
  CHECK(walk.run().weights == walk.saving.dir / "model.pt.initial");
  CHECK(walk.new_bests() == std::vector{false, false, false});
  CHECK(walk.weight("model.pt.recommended") == 0);
  CHECK(walk.weight("model.pt.best") == (ranks_afresh ? 2 : 1));
  CHECK(walk.weight("model.pt") == 4);
  CHECK_THAT(walk.log.text(),
             ContainsSubstring("warning: training has not beaten") && ContainsSubstring("0.5 for model.pt.initial"));
}

TEST_CASE("only pretrained weights are validated first, and that moves no count") {
  const TempDir dir;
  Walk walk{.saving = {.dir = dir.path()}, .goal = 2, .loads = GENERATE(false, true)};
  walk.options = {.max_epoch = 9, .early_stopping = {.patience = 2}};
  walk.options.pretrained = GENERATE(as<std::optional<bool>>(), std::nullopt, false, true);
  const etude::Summary summary = walk.run();
  CHECK(summary.weights == dir / "model.pt.best");
  CHECK(summary.updates == 4);
  CHECK(walk.new_bests() == std::vector{true, true, false, false});
  CHECK(fs::exists(dir / "model.pt.initial") == walk.options.pretrained.value_or(walk.loads));
}

TEST_CASE("the loss chooses the weights while the first criterion has no score, and that criterion may be corrected") {
  const TempDir dir;
  Walk walk{.saving = {.dir = dir.path(), .keep_best = 1, .criteria = {{"acc", etude::Better::higher}}},
            .goal = GENERATE(0.0, 1.0),
            .loads = true};
  CHECK(walk.run().weights == dir / (walk.goal == 0 ? "model.pt.initial" : "model.pt.best"));
  CHECK(walk.weight("model.pt.recommended") == walk.goal);
  CHECK_THAT(walk.log.text(), ContainsSubstring("the loss ranks them instead"));
  walk.saving.criteria = {{"errors"}};
  walk.run();
  CHECK(walk.weight("model.pt.recommended") == 4);
}

TEST_CASE("a run's folder loads the weights that the run hands on") {
  const auto [goal, excludes, weight] = GENERATE(
      table<double, std::vector<std::string>, double>({{0, {}, 0}, {1, {}, 1}, {2.4, {}, 2.5}, {1, {"w"}, 1}}));
  const TempDir dir;
  Walk{.saving = {.dir = dir.path(), .average_best = excludes.empty() ? 4 : 0, .export_excludes = excludes},
       .goal = goal,
       .loads = excludes.empty()}
      .run();
  const auto dial = std::make_shared<Dial>();
  const fs::path read = etude::load_pretrained(dial, {.path = dir.path()}).path;
  CHECK(dial->value() == weight);
  CHECK(read == (excludes.empty() ? etude::recommended_weights(dir.path()) : dir / "checkpoints/000001-update-1"));
}

TEST_CASE("the initial and the recommended weights pass through a mirror") {
  const TempDir dir;
  // Before version 1.63, rclone always wrote in place.
  const fs::path rclone = dir.write("rclone", "#!/bin/sh\nexec '" ETUDE_RCLONE "' --inplace --transfers=1 \"$@\"\n");
  fs::permissions(rclone, fs::perms::owner_all);
  Walk walk{.saving = {.mirror = {.remote = dir / "mirror", .rclone = rclone}}, .goal = 1, .loads = true};
  const auto run = [&](const char* folder, std::int64_t epochs) {
    walk.saving.dir = dir / folder;
    walk.options.max_epoch = epochs;
    const fs::path weights = walk.run().weights;
    CHECK_THAT(walk.log.text(), !ContainsSubstring("is gone"));
    CHECK(walk.weight("model.pt.initial") == 0);
    CHECK(etude::recommended_weights(dir / "mirror") == dir / "mirror" / weights.filename());
    return weights.filename();
  };
  walk.data = {{.grad = 0}};
  CHECK(run("a", 1) == "model.pt.initial");
  walk.loads = false;
  walk.data = {{.grad = -1}};
  CHECK(run("b", 2) == "model.pt.best");
  CHECK(run("a", 2) == "model.pt.best");  // this folder is behind, and its link is to the initial weights
  fs::remove(dir / "a/model.pt.initial");
  CHECK(run("a", 2) == "model.pt.best");
}

TEST_CASE("a mirror has the initial weights before its first checkpoint, and they alone do not refuse a restart") {
  const TempDir dir;
  const fs::path rclone =
      dir.write("rclone", "#!/bin/sh\ncase \"$*\" in *manifest.json*) touch '" + (dir / "failed").string() +
                              "'; exit 1;; esac\nexec '" ETUDE_RCLONE "' \"$@\"\n");
  fs::permissions(rclone, fs::perms::owner_all);
  Walk walk{.saving = {.dir = dir / "a", .mirror = {.remote = dir / "mirror", .rclone = rclone, .wait_seconds = 0}},
            .options = {.max_epoch = 2},
            .loads = true,
            .after = {[&](etude::Run& run) {
              if (run.updates() == 2) {
                await_condition([&] { return fs::exists(dir / "failed"); });
              }
            }}};
  walk.run();
  CHECK(etude::WeightsFile(dir / "mirror/model.pt.initial").read("w").item<double>() == 0);
  walk.saving = {.dir = dir / "b", .mirror = {.remote = dir / "mirror", .rclone = ETUDE_RCLONE}};
  CHECK(walk.run().weights == dir / "b/model.pt.initial");
  CHECK((read_file(dir / "mirror/model.pt.initial") == read_file(dir / "b/model.pt.initial")));
}

TEST_CASE("pretrained weights that no checkpoint policy keeps do not excuse a run that has diverged") {
  const std::vector<Reading> growing{{.loss = 1}, {.loss = 1e4}, {.loss = 1e4}, {.loss = 1e4}};
  const etude::FitOptions options{.max_epoch = 1, .pretrained = true};
  CHECK_THAT(error_of([&] { Rig{}.fit(std::make_shared<Dial>(), options, growing, growing); }),
             ContainsSubstring("diverged"));
  const TempDir dir;
  SavingRig rig{.saving = {.dir = dir.path()}};
  CHECK(rig.fit(std::make_shared<Dial>(), options, growing, growing).updates == 4);
}

TEST_CASE("a run with a new output layer fails if it diverges") {
  const TempDir dir;
  etude::save_pt(dir / "base.pt", etude::ModuleView(make_net()).state_dict());
  const std::vector<Batch> data = make_batches({4, 4, 4, 4});
  const auto fit = [&](const char* folder, const std::vector<std::string>& excludes) {
    const auto net = make_net();
    etude::load_pretrained(net, {.path = dir / "base.pt", .excludes = excludes});
    return SavingRig{
        .saving = {.dir = dir / folder}, .optimizer = etude::Sgd{{.lr = 50}}, .scheduler = etude::ConstantLr{}}
        .fit(net, {.max_epoch = 2}, data, data);
  };
  CHECK(fit("whole", {}).weights == dir / "whole/model.pt.initial");
  CHECK_THAT(error_of([&] { fit("new", {"second"}); }), ContainsSubstring("diverged"));
}

TEST_CASE("a TorchScript module is pretrained, and a run without checkpoints says that it has not improved") {
  torch::jit::Module module("Scripted");
  module.register_parameter("w", torch::zeros({1}, torch::requires_grad()), /*is_buffer=*/false);
  const auto step = [](torch::jit::Module& own, const Tensor& goal) -> etude::StepOutput {
    return {(own.attr("w").toTensor() - goal).square().sum()};
  };
  Recorder log;
  etude::Trainer{etude::with_loss(module, step), etude::Sgd{{.lr = 0.1}}, etude::ConstantLr{}, on_cpu(), std::ref(log)}
      .fit(std::vector{torch::ones({1})}, std::vector{-torch::ones({1})}, {.max_epoch = 2});
  CHECK_THAT(log.text(),
             ContainsSubstring("warning: no validation has beaten the pretrained weights, whose loss was 1"));
  CHECK(module.attr("w").toTensor().item<double>() == Approx(0.36));
}

const RankProgram kChoices(
    "choices", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
      const std::vector<Batch> train = make_batches({4, 5, 6, 3, 2, 7});
      const std::vector<Batch> valid = make_batches({5, 6, 4}, 2);
      json result;
      for (const bool pretrained : {true, false}) {
        SavingRig rig = rank.rig(policy);
        rig.saving.average_best = 3;
        const auto net = make_net({.batch_norm = true, .dropout = 0.2});
        const etude::Summary summary = rig.fit(
            net, {.max_epoch = 3, .running_average = {.ema_decay = 0.5}, .pretrained = pretrained}, train, valid);
        const json said = etude::Communicator(rank.world).broadcast_object(rig.log.text());
        result.push_back(
            {{"folder", rig.saving.dir}, {"file", summary.weights}, {"said", said}, {"left", listed(snapshot(net))}});
      }
      return result;
    }));

TEST_CASE("under each policy, each candidate gets the score that its file has", "[ranks]") {
  const TempDir dir;
  const Batch valid = joined(make_batches({5, 6, 4}, 2));
  for_each_result(kChoices.run(2, json::object(), dir.path()), [&](const json& result) {
    const fs::path folder = result[0]["folder"].get<std::string>();
    std::map<double, fs::path> by_loss;
    for (const char* file : {"model.pt.initial", "model.pt.best", "model.pt.avg3"}) {
      const auto net = make_net({.batch_norm = true, .seed = 1});
      etude::load_pretrained(net, {.path = folder / file, .strict = true});
      net->eval();
      const auto loss = net->forward(valid).loss.item<double>();
      by_loss[loss] = folder / file;
      CHECK_THAT(result[0]["said"].get<std::string>(),
                 ContainsSubstring(etude::detail::concat(std::setprecision(4), loss, " for ", file)));
    }
    CHECK(result[0]["file"].get<std::string>() == by_loss.begin()->second);
    CHECK(gap(weights_in(folder / "model.pt.initial"), by_name(snapshot(make_net({.batch_norm = true})))) == 0);
    CHECK(distance(result[0]["left"], result[1]["left"]) == 0);
  });
}

TEST_CASE("a run that skips most of its updates fails each time, and recommends nothing") {
  const TempDir dir;
  Walk walk{.saving = {.dir = dir.path(), .average_best = 2}, .options = {.max_epoch = 2}};
  walk.data.assign(10, {.grad = kNan});
  walk.data[3].grad = GENERATE(kNan, -1.0);
  for (int attempt = 0; attempt < 2; ++attempt) {
    CHECK_THAT(walk.error(), ContainsSubstring("of its 20 updates were skipped") && ContainsSubstring("no weights"));
    CHECK(!fs::exists(dir / "model.pt.best"));
    CHECK(!fs::exists(dir / "model.pt.recommended"));
    CHECK(etude::recommended_weights(dir.path()).empty());
    CHECK_THAT(refusal_of([&] { etude::load_pretrained(std::make_shared<Dial>(), {.path = dir.path()}); }),
               ContainsSubstring("no sound weights"));
  }
  walk.options.max_skipped_share = 1;
  CHECK(walk.run().weights == dir / "model.pt.best");
}

TEST_CASE("the skips of fp16's search for a scale do not fail a short run") {
  Rig rig{.amp = {.dtype = torch::kHalf, .scaler = {.init_scale = 0x1p26}}};
  const etude::Summary summary = rig.fit(make_net(), {.max_epoch = 14}, make_batches({4}));
  CHECK(summary.skipped_updates > summary.updates);
  CHECK(summary.updates > 0);
}

TEST_CASE("a last validation that is not finite fails the run, and is not ranked by another metric") {
  const TempDir dir;
  Walk walk{.saving = {.dir = dir.path(), .criteria = {{"errors"}}}, .broken_from = 3};
  for (int attempt = 0; attempt < 2; ++attempt) {
    CHECK_THAT(walk.error(), ContainsSubstring("validation's 'loss' is") && ContainsSubstring("model.pt.best"));
    CHECK(walk.weight("model.pt.best") == 2);
    CHECK(walk.weight("model.pt.recommended") == 2);
  }
}

TEST_CASE("weights that are not finite fail the run, but a constant mask does not") {
  const auto net = make_net();
  net->register_buffer("mask", torch::tensor({kInf, -kInf}));
  const std::vector<Batch> data = make_batches({4, 4});
  CHECK(Rig{}.fit(net, {.max_epoch = 1}, data).updates == 2);
  Rig rig{.after = {[&](etude::Run& run) {
            if (run.updates() == 2) {
              net->second->bias.detach().fill_(-kInf);
            }
          }}};
  CHECK_THAT(error_of([&] { rig.fit(net, {.max_epoch = 1}, data); }),
             ContainsSubstring("the weights are not finite: second.bias."));
}

TEST_CASE("a run that has diverged fails, and a run with a few wild batches does not") {
  const TempDir dir;
  SavingRig rig{.saving = {.dir = dir.path()}, .optimizer = etude::Sgd{{.lr = 50}}, .scheduler = etude::ConstantLr{}};
  const std::vector<Batch> data = make_batches({4, 4, 4, 4});
  for (int attempt = 0; attempt < 2; ++attempt) {
    CHECK_THAT(error_of([&] { rig.fit(make_net(), {.max_epoch = 2}, data, data); }), ContainsSubstring("diverged"));
    CHECK(etude::recommended_weights(dir.path()).empty());
  }
  CHECK(rig.fit(make_net(), {.max_epoch = 2, .max_loss_growth = 0}, data, data).updates == 8);
  const std::vector<Reading> wild{{.loss = 0.01}, {.loss = 15}, {.loss = 1e6}, {.loss = 9}, {.loss = 1e6}};
  CHECK(Rig{}.fit(std::make_shared<Dial>(), {.max_epoch = 1}, wild).updates == 5);
}

}  // namespace
}  // namespace testing
