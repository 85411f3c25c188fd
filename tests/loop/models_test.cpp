// The kinds of model that the trainer takes, and what it says about a wrong step.
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/script.h>

#include "support/testing.hpp"

namespace testing {
namespace {

TEST_CASE("with_loss trains a plain module as its own forward would, and validates with its own step") {
  const std::vector<Batch> batches = make_batches({3, 5});
  const auto truth = make_net();
  Rig{}.fit(truth, {.max_epoch = 2}, batches);

  torch::manual_seed(NetOptions{}.seed);
  const torch::nn::Linear first(4, 8);
  const torch::nn::Sequential plain(
      {{"first", first}, {"act", torch::nn::Tanh()}, {"second", torch::nn::Linear(8, 1)}});
  const auto step = [](auto& module, const Batch& batch) {
    return etude::StepOutput{torch::mse_loss(module->forward(batch.x), batch.y), batch.size()};
  };
  const auto decode = [](auto& module, const Batch&) {
    return etude::StepOutput{.stats = {{"idle", !module->is_training() && !torch::GradMode::is_enabled()}}};
  };
  etude::Trainer trainer{etude::with_loss(plain, step, decode), etude::Sgd{}, etude::ConstantLr{}, on_cpu()};
  CHECK(trainer.fit(batches, batches, {.max_epoch = 2}).valid.value().metrics == etude::Metrics{{"idle", 1}});
  CHECK(gap(snapshot(plain), snapshot(truth)) == 0);
}

TEST_CASE("a TorchScript module trains, validates repeatably, and reloads with its new weights") {
  torch::jit::Module script("Scripted");
  script.register_parameter("weight", torch::zeros({1, 4}, torch::requires_grad()), /*is_buffer=*/false);
  script.register_attribute("training", c10::BoolType::get(), false);
  script.define("def forward(self, x):\n  return torch.linear(torch.dropout(x, 0.1, self.training), self.weight)\n");
  std::vector<Batch> batches = make_batches({16, 16});
  for (Batch& batch : batches) {
    batch.y = batch.x.sum(1, /*keepdim=*/true);
  }
  const auto step = [](torch::jit::Module& module, const Batch& batch) {
    return etude::StepOutput{.loss = torch::mse_loss(module({batch.x}).toTensor(), batch.y),
                             .stats = {{"training", module.is_training()}}};
  };
  etude::Trainer trainer{etude::with_loss(script, step), etude::Sgd{}, etude::ConstantLr{}, on_cpu()};
  const double before = trainer.validate(batches).metrics.at("loss");
  CHECK(trainer.fit(batches, {.max_update = 20}).train.metrics.at("training") == 1);
  CHECK(trainer.validate(batches).metrics.at("loss") < before / 10);
  CHECK(trainer.validate(batches).metrics == trainer.validate(batches).metrics);
  std::stringstream file;
  script.save(file);
  CHECK(gap(snapshot(torch::jit::load(file)), snapshot(script)) == 0);
}

TEST_CASE("fit leaves an ordinary module, and the generator as it was, even when it throws") {
  const auto net = make_net({.batch_norm = true, .dropout = 0.5});
  const std::vector<Batch> batches = make_batches({3, 4});
  const bool throws = GENERATE(false, true);
  net->tamper = [&](const Batch& batch, etude::StepOutput&) {
    CHECK(net->is_training());
    if (throws && batch.size() == 4) {
      throw std::logic_error("the user's own");
    }
  };
  net->eval();
  torch::manual_seed(5);
  const Tensor expected = torch::rand({3});
  torch::manual_seed(5);
  const std::string error = error_of<std::logic_error>(
      [&] { Rig{}.fit(net, {.max_epoch = 1, .accum_grad = 2, .deterministic = true}, batches); });
  CHECK(error == (throws ? "the user's own" : "(no error)"));
  CHECK(torch::rand({3}).equal(expected));
  CHECK(!net->norm->is_training());
  CHECK(!net->first->weight.grad().defined());
  CHECK(!at::globalContext().deterministicAlgorithms());
}

TEST_CASE("a part that its owner put in evaluation mode stays there through validation") {
  const auto net = make_net({.batch_norm = true});
  net->norm->eval();
  const std::vector<Batch> batches = make_batches({3, 4});
  Rig{}.fit(net, {.max_epoch = 2}, batches, batches);
  CHECK(net->norm->num_batches_tracked.item<int>() == 0);
  CHECK(net->first->is_training());
}

TEST_CASE("a host may call fit with gradients off, but not with a model made under InferenceMode") {
  const std::vector<Batch> batches = make_batches({3});
  const auto net = make_net();
  const c10::InferenceMode serving;
  CHECK(Rig{}.fit(net, {.max_epoch = 2}, batches).updates == 2);
  CHECK_THAT(error_of([&] { Rig{}.fit(make_net(), {}, batches); }), ContainsSubstring("made under InferenceMode"));
}

TEST_CASE("batches that a host has made under InferenceMode train as ordinary ones do") {
  const auto step = [](torch::nn::Linear& module, const Tensor& x) {
    return etude::StepOutput{module(x).square().mean()};
  };
  const auto weights_after = [&](bool serving) {
    torch::manual_seed(0);
    const torch::nn::Linear line(2, 1);
    const c10::InferenceMode mode(serving);
    etude::Trainer{etude::with_loss(line, step), etude::Sgd{}, etude::ConstantLr{}, on_cpu()}.fit(
        std::vector{torch::ones({3, 2})}, {.max_epoch = 2});
    return line->weight;
  };
  CHECK(weights_after(true).equal(weights_after(false)));
}

TEST_CASE("a traced module trains as its source does, and a frozen one validates but says why it cannot train") {
  torch::jit::Module traced("Traced");
  traced.register_parameter("weight", torch::zeros({1, 4}, torch::requires_grad()), /*is_buffer=*/false);
  traced.register_attribute("training", c10::BoolType::get(), false);
  const std::vector<Batch> batches = make_batches({3, 5});
  const Tensor weight = traced.attr("weight").toTensor();
  const auto tracing = torch::jit::tracer::trace(
      {batches[0].x}, [&](torch::jit::Stack in) { return torch::jit::Stack{torch::linear(in[0].toTensor(), weight)}; },
      [](const Tensor&) { return std::string(); }, /*strict=*/true, /*force_outplace=*/false, &traced);
  traced.type()->addMethod(traced._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(traced.type()->name().value(), "forward"), tracing.first->graph));

  const auto trainer_of = [](const auto& module, const auto& forward) {
    const auto step = [forward](auto& model, const Batch& batch) {
      return etude::StepOutput{torch::mse_loss(forward(model, batch.x), batch.y), batch.size()};
    };
    return etude::Trainer{etude::with_loss(module, step), etude::Sgd{}, etude::ConstantLr{}, on_cpu()};
  };
  const auto call = [](torch::jit::Module& module, const Tensor& x) { return module({x}).toTensor(); };
  const torch::nn::Linear source(torch::nn::LinearOptions(4, 1).bias(false));
  torch::nn::init::zeros_(source->weight);
  trainer_of(source, [](auto& module, const Tensor& x) { return module(x); }).fit(batches, {.max_epoch = 3});
  trainer_of(traced, call).fit(batches, {.max_epoch = 3});
  CHECK(weight.abs().sum().item<double>() > 0);
  CHECK(weight.allclose(source->weight, 0, 1e-6));

  auto frozen = trainer_of(torch::jit::freeze(traced), call);
  CHECK(std::abs(frozen.validate(batches).metrics.at("loss") -
                 trainer_of(traced, call).validate(batches).metrics.at("loss")) < 1e-6);
  CHECK_THAT(error_of([&] { frozen.fit(batches); }), ContainsSubstring("do not freeze a TorchScript module"));
}

TEST_CASE("a step that cannot be trained on is named, with its batch") {
  using Tamper = std::function<void(etude::StepOutput&)>;
  const auto [tamper, message] = GENERATE(table<Tamper, std::string>({
      {[](etude::StepOutput& out) { out.loss = out.loss.expand({3}); }, "has shape [3]"},
      {[](etude::StepOutput& out) { out.loss = out.loss.detach(); }, "has no gradient"},
      {[](etude::StepOutput& out) { out.loss = Tensor(); }, "returned no loss"},
      {[](etude::StepOutput& out) { out.loss = torch::ones({}, torch::requires_grad()); }, "gave no parameter"},
      {[](etude::StepOutput& out) { out.weight = -1; }, "is -1"},
      {[](etude::StepOutput& out) { out.weight = torch::ones({2}); }, "weight for"},
      {[](etude::StepOutput& out) { out.stats["acc"] = torch::ones({2}); }, "acc for"},
  }));
  const auto net = make_net();
  net->tamper = [change = tamper](const Batch&, etude::StepOutput& output) { change(output); };
  CHECK_THAT(error_of([&] { Rig{}.fit(net, {}, make_batches({2})); }),
             ContainsSubstring(message) && ContainsSubstring("u0, u1"));
}

TEST_CASE("a model with nothing to train, and options out of range, are refused") {
  const auto net = make_net();
  const std::vector<Batch> batches = make_batches({2});
  CHECK_THAT(refusal_of([&] { Rig{}.fit(net, {.accum_grad = 0}, batches); }), ContainsSubstring("accum_grad is 0"));
  CHECK_THAT(refusal_of([&] { Rig{}.fit(net, {.grad_clip = kNan}, batches); }), ContainsSubstring("grad_clip is nan"));
  CHECK_THAT(refusal_of([] { etude::World(torch::Device("cuda:99")); }), ContainsSubstring("cuda:99"));
  CHECK_THAT(error_of([&] { Rig{}.fit(std::shared_ptr<Net>(), {}, batches); }), ContainsSubstring("null pointer"));
  for (const Tensor& parameter : net->parameters()) {
    parameter.requires_grad_(false);
  }
  CHECK_THAT(error_of([&] { Rig{}.fit(net, {}, batches); }), ContainsSubstring("no parameter to train"));
}

}  // namespace
}  // namespace testing
