// With the default options, buffers and resumes give what a user would expect.
#include <torch/csrc/jit/api/module.h>

#include "support/ranks.hpp"

namespace testing {
namespace {

TEST_CASE("a resume applies another learning rate") {
  const TempDir dir;
  const auto dial = std::make_shared<Dial>();
  const auto train = [&](double lr, std::int64_t epochs) {
    SavingRig rig{.saving = {.dir = dir.path()}, .optimizer = etude::Sgd{{.lr = lr}}, .scheduler = etude::ConstantLr{}};
    rig.fit(dial, {.max_epoch = epochs}, std::vector<Reading>(1));
    return rig.log.text();
  };
  train(1, 1);
  CHECK_THAT(train(0.25, 2), ContainsSubstring("[0.25] in place of the checkpoint's [1]"));
  CHECK_THAT(train(0.25, 3), !ContainsSubstring("in place of"));
  CHECK(dial->value() == -1.5);
}

/// LibTorch's SGD under another name, which is therefore saved in LibTorch's own archive.
struct ArchivedSgd : torch::optim::SGD {
  using SGD::SGD;
};

TEST_CASE("a resume applies the other options of an optimizer that saves itself") {
  const TempDir dir;
  const auto dial = std::make_shared<Dial>();
  for (const int epochs : {1, 2}) {
    const auto options = torch::optim::SGDOptions(1).weight_decay(epochs == 1 ? 0 : 0.5);
    SavingRig{.saving = {.dir = dir.path()},
              .optimizer = etude::stock<ArchivedSgd>(options),
              .scheduler = etude::ConstantLr{}}
        .fit(dial, {.max_epoch = epochs}, std::vector<Reading>(1));
  }
  CHECK(dial->value() == -1.5);
}

TEST_CASE("a run without validation survives damage to its newest checkpoint") {
  const TempDir dir;
  const auto train = [&](std::int64_t epochs) {
    const auto dial = std::make_shared<Dial>();
    SavingRig{.saving = {.dir = dir.path()}, .optimizer = etude::Sgd{{.lr = 1}}, .scheduler = etude::ConstantLr{}}.fit(
        dial, {.max_epoch = epochs}, std::vector<Reading>(1));
    return dial->value();
  };
  train(3);
  fs::resize_file(etude::list_checkpoints(dir.path()).back().path / "model.0.safetensors", 3);
  CHECK(train(4) == -4);
}

TEST_CASE("fit names the parameters that no pretrained file has had, unless they were excluded") {
  const TempDir dir;
  etude::save_pt(dir / "first.pt", {{"first.weight", torch::ones({8, 4})}});
  etude::save_pt(dir / "bias.pt", {{"first.bias", torch::ones({8})}});
  const auto net = make_net();
  etude::load_pretrained(net, {.path = dir / "first.pt", .excludes = {"second.bias"}});
  etude::load_pretrained(net, {.path = dir / "bias.pt", .excludes = {"second"}});
  Rig rig;
  rig.fit(net, {.max_epoch = 1}, make_batches({4}));
  CHECK_THAT(rig.log.text(), ContainsSubstring("which start at random: second.weight. "));
}

TEST_CASE("an EMA averages BatchNorm's statistics") {
  const auto net = make_net({.batch_norm = true});
  Tensor expected;
  Rig rig{.after = {[&](etude::Run& /*run*/) {
            expected = expected.defined() ? (expected + net->norm->running_mean) / 2 : net->norm->running_mean.clone();
          }}};
  rig.fit(net, {.max_epoch = 1, .running_average = {.ema_decay = 0.5}}, make_batches({4, 5, 6, 7}));
  CHECK(net->norm->running_mean.allclose(expected, 0, 1e-6));
}

TEST_CASE("a frozen part's BatchNorm keeps its statistics, and normalises with them") {
  const std::string how = GENERATE("freeze", "the norm alone", "by hand", "by a callback");
  CAPTURE(how);
  const std::vector<Batch> data = make_batches({4, 5, 6});
  const auto truth = make_net({.batch_norm = true});
  const auto net = make_net({.batch_norm = true});
  const auto freeze_by_hand = [&](Net& model) {
    for (const auto& item : model.named_parameters()) {
      item.value().requires_grad_(item.key().starts_with("second") ||
                                  (how == "the norm alone" && item.key().starts_with("first")));
    }
  };
  const auto after_first = [&](Net& model, bool evaluates) {
    return AfterUpdate{[&, evaluates](etude::Run& /*run*/) {
      freeze_by_hand(model);
      model.norm->train(!evaluates);
    }};
  };
  if (how == "by a callback") {
    Rig{.after = after_first(*truth, true)}.fit(truth, {.max_epoch = 2}, data);
    Rig{.after = after_first(*net, false)}.fit(net, {.max_epoch = 2}, data);
  } else {
    freeze_by_hand(*truth);
    truth->norm->eval();
    Rig{}.fit(truth, {.max_epoch = 2}, data);
    if (how == "by hand") {
      freeze_by_hand(*net);
    } else {
      etude::freeze(net, {.freeze_param = {"norm", how == "freeze" ? "first" : "norm"}});
    }
    Rig{}.fit(net, {.max_epoch = 2}, data);
  }
  CHECK(gap(snapshot(net), snapshot(truth)) == 0);
  CHECK(net->norm->num_batches_tracked.item<int>() == (how == "by a callback" ? 1 : 0));
  CHECK(net->norm->is_training());
}

TEST_CASE("BatchNorm's statistics follow a trained layer if only the norm's own weights are frozen") {
  const auto net = make_net({.batch_norm = true});
  etude::freeze(net, {.freeze_param = {"norm.weight", "norm.bias"}});
  Rig{}.fit(net, {.max_epoch = 1}, make_batches({4, 5, 6}));
  CHECK(net->norm->num_batches_tracked.item<int>() == 3);
}

TEST_CASE("a frozen BatchNorm in TorchScript keeps its statistics, with a warning if its mode is fixed") {
  const bool traced = GENERATE(false, true);
  torch::jit::Module norm("Norm");
  norm.register_attribute("training", c10::BoolType::get(), true);
  norm.register_buffer("running_mean", torch::ones({4}));
  norm.register_buffer("running_var", torch::ones({4}));
  norm.define(std::string("def forward(self, x):\n  return torch.batch_norm(x, None, None, self.running_mean, ") +
              "self.running_var, " + (traced ? "True" : "self.training") + ", 0.1, 0.0001, False)\n");
  torch::jit::Module model("Model");
  model.register_module("norm", norm);
  model.register_parameter("w", torch::zeros({1}, torch::requires_grad()), /*is_buffer=*/false);
  etude::freeze(model, {.freeze_param = {"norm"}});
  const auto step = [&](torch::jit::Module& own, const Batch& batch) -> etude::StepOutput {
    return {(norm.forward({batch.x}).toTensor() * own.attr("w").toTensor()).mean()};
  };
  const std::vector<Batch> data = make_batches({6});
  Recorder log;
  etude::Trainer{etude::with_loss(model, step), etude::Sgd{{.lr = 1}}, etude::ConstantLr{}, on_cpu(), std::ref(log)}
      .fit(data, {.max_epoch = 1});
  CHECK(norm.attr("running_mean").toTensor().equal(torch::ones({4})));
  CHECK(model.attr("w").toTensor().item<double>() ==
        Approx(traced ? 0 : 1 - data[0].x.mean().item<double>()).margin(1e-3));
  CHECK((log.text().find("fixed in training mode") != std::string::npos) == traced);
}

/// Subtracts a running mean of its inputs, which is in a small buffer or in a large table.
struct Centering : Net {
  explicit Centering(std::int64_t rows) : Net({}), centre(register_buffer("centre", torch::zeros({rows, 4}))) {}
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): on purpose
  etude::StepOutput forward(const Batch& batch) {
    const Batch centred{.x = batch.x - centre[0], .y = batch.y};
    if (is_training()) {
      centre[0].lerp_(batch.x.mean(0), 0.5);
    }
    return Net::forward(centred);
  }
  Tensor centre;
};

const RankProgram kIntervals("intervals", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
                               const std::vector<Batch> data = make_batches({4, 5, 6, 3, 2, 7, 4, 4, 5, 3, 6});
                               json results;
                               for (const std::string how : {"plain", "saves", "validates", "resumes"}) {
                                 SavingRig rig = rank.rig(policy);
                                 rig.saving.save_interval = how == "saves" ? 2 : 0;
                                 const etude::FitOptions options{.max_epoch = 1,
                                                                 .validate_interval = how == "validates" ? 2 : 0};
                                 const std::int64_t rows = policy == "ddp" ? 10000 : 1;
                                 if (how == "resumes") {
                                   rig.after = preempt_at(3);
                                   rig.fit(std::make_shared<Centering>(rows), options, data, data);
                                 }
                                 const auto net = std::make_shared<Centering>(rows);
                                 rig.fit(net, options, data, data);
                                 results.push_back(weights_of(net));
                               }
                               return results;
                             }));

TEST_CASE("saves, validations and resumes change nothing where a model reads a buffer that it updates", "[ranks]") {
  for_each_result(kIntervals.run(2), [](const json& results) {
    for (const json& weights : results) {
      CHECK(distance(weights, results[0]) == 0);
    }
  });
}

}  // namespace
}  // namespace testing
