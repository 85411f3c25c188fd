// What only the sharding policies have to get right.
#include <torch/script.h>

#include "etude/parallel/detail/zero/weight_access_hook.hpp"
#include "support/ctc.hpp"
#include "support/ranks.hpp"
#include "support/tensor_bytes.hpp"

namespace testing {
namespace {

TEST_CASE("LibTorch still reports each use of a marked tensor, of its views, and in backward") {
  using etude::detail::WeightAccessHook;
  struct Counting final : WeightAccessHook::Owner {
    void need(std::span<const std::size_t> units) override { uses += std::ssize(units); }
    std::string name_of(std::size_t /*unit*/) const override { return "it"; }
    std::int64_t uses = 0;
  } owner;
  const Tensor plain = torch::ones({2, 2});
  const Tensor weight = torch::zeros({2, 2}, torch::requires_grad());
  WeightAccessHook::point(weight, plain, /*marked=*/true);
  WeightAccessHook::register_with(plain.storage().unsafeGetStorageImpl(), owner, 0);
  const Tensor view = weight.t();
  CHECK(std::exchange(owner.uses, 0) == 1);
  const Tensor loss =
      torch::cat({view, weight.detach()}).mm(torch::ones({2, 2}, torch::requires_grad()).mm(weight)).sum();
  CHECK(std::exchange(owner.uses, 0) == 4);
  loss.backward();
  CHECK(std::exchange(owner.uses, 0) > 0);
  CHECK((weight.grad() + 1).sum().item<double>() > 0);
  CHECK(owner.uses == 0);
  CHECK_THAT(error_of([&] { weight.detach().clamp_(0, 1); }), ContainsSubstring("the write would be lost"));
  WeightAccessHook::unregister(owner);
}

struct Pair : torch::nn::Module {
  Tensor a = register_parameter("a", torch::zeros({16}));
  Tensor b = register_parameter("b", torch::zeros({16}));
  etude::StepOutput forward(const Reading& /*batch*/) const { return {3 * a[0] + 4 * b[15]}; }
};

const RankProgram kClipping("clipping", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
                              const auto pair = std::make_shared<Pair>();
                              SavingRig rig = rank.rig(policy);
                              rig.optimizer = etude::Sgd{{.lr = 1}};
                              const etude::Summary summary = rig.fit(pair, {.max_epoch = 1, .grad_clip = 1},
                                                                     std::vector<Reading>(rank.world.size()));
                              return json{summary.train.grad_norm.value(), -pair->a[0].item<double>(),
                                          -pair->b[15].item<double>()};
                            }));

TEST_CASE("shards that hold 3 and 4 have the norm 5, and replicas count once", "[ranks]") {
  const auto check = [](const json& result) { CHECK(distance(result, {5, 0.6, 0.8}) < 1e-6); };
  for_each_result(kClipping.run(2), check);
  for_each_result(kClipping.run(4, {{"policies", {"hybrid"}}}), check);
}

/// A layered LSTM, an operator that names three units, and weights that are not contiguous.
struct Intricate : torch::nn::Module {
  Intricate() { convolution->weight.set_data(convolution->weight.contiguous(at::MemoryFormat::ChannelsLast)); }

  etude::StepOutput forward(const Batch& batch) {
    const Tensor image = convolution(batch.x.view({-1, 2, 2, 1})).reshape({-1, 1, 4});
    const Tensor states = std::get<0>(lstm(image)).squeeze(1);
    const Tensor table = embedding(torch::zeros({batch.size()}, batch.x.options().dtype(torch::kLong)));
    const Tensor all = torch::cat({convolution->bias, lstm->named_parameters()["bias_hh_l1"], embedding->weight[1]});
    return {torch::mse_loss((states + table).sum(1, true), batch.y) + all.square().mean(), batch.size()};
  }

  torch::nn::Conv2d convolution =
      register_module("convolution", torch::nn::Conv2d(torch::nn::Conv2dOptions(2, 2, 3).padding(1)));
  torch::nn::LSTM lstm = register_module("lstm", torch::nn::LSTM(torch::nn::LSTMOptions(4, 4).num_layers(2)));
  torch::nn::Embedding embedding =
      register_module("embedding", torch::nn::Embedding(torch::nn::EmbeddingOptions(5, 4).sparse(true)));
};

torch::jit::Module scripted_net() {
  torch::jit::Module whole("Whole");
  for (const char* name : {"a", "b", "c"}) {
    torch::jit::Module layer("Layer");
    layer.register_attribute("training", c10::BoolType::get(), true);
    layer.register_parameter("w", (torch::randn({4, 4}) / 2).requires_grad_(), false);
    layer.define("def forward(self, x):\n  return torch.tanh(x.matmul(self.w.t()) * 2 + 1)\n");
    whole.register_module(name, layer);
  }
  whole.register_attribute("training", c10::BoolType::get(), true);
  whole.define("def forward(self, x):\n  return self.c.forward(self.b.forward(self.a.forward(x))).sum(1, True)\n");
  return whole;
}

const RankProgram kIntricate(
    "intricate", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
      const etude::FitOptions options{.max_epoch = 3, .accum_grad = 2 / rank.world.size()};
      const json by_type =
          policy == "fsdp" ? json{{"units", {{"types", {"LSTM"}}, {"names", {"conv*"}}}}} : json::object();
      torch::manual_seed(1);
      const auto model = std::make_shared<Intricate>();
      rank.rig(policy, by_type).fit(model, options, make_batches({3, 2, 4}));

      const torch::jit::Module script = scripted_net();
      const auto step = [](torch::jit::Module& module, const Batch& batch) {
        return etude::StepOutput{torch::mse_loss(module.forward({batch.x}).toTensor(), batch.y), batch.size()};
      };
      etude::Trainer{etude::with_loss(script, step), etude::Sgd{}, etude::ConstantLr{},
                     rank.policy(policy, policy == "fsdp" ? json{{"units", {{"types", {"Layer"}}}}} : json::object())}
          .fit(make_batches({3, 2, 4}), options);
      return json{weights_of(model), weights_of(script), model->convolution->weight.strides().vec()};
    }));

TEST_CASE("LSTMs, sparse gradients, channels-last weights and TorchScript train sharded", "[ranks][two-ranks]") {
  const json truth = kIntricate.alone();
  for_each_result(kIntricate.run(2, {{"unit", 10}, {"policies", {"ddp", "zero1", "zero3", "fsdp"}}}),
                  [&](const json& result) {
                    CHECK(distance(result[0], truth[0]) < 1e-5);
                    CHECK(distance(result[1], truth[1]) < 1e-5);
                    CHECK(result[2] == truth[2]);
                  });
}

const RankProgram kLowered(
    "lowered", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) -> json {
      const auto model = make_ctc();
      SavingRig rig = rank.rig(policy, {{"working_dtype", "bf16"}}, policy);
      rig.optimizer = etude::Sgd{{.lr = 0.01}};
      rig.amp = {torch::kBFloat16};
      json during;
      rig.after = {[&](etude::Run&) {
        during = {model->named_parameters()["head.weight"].scalar_type() == torch::kBFloat16,
                  model->named_buffers()["blocks.0.convolution.batch_norm.running_var"].scalar_type() == torch::kFloat};
      }};
      const etude::Summary summary = rig.fit(model, {.max_epoch = 2}, speech_loader(16), speech_loader(5));

      const auto plain = make_ctc(0.1, /*seed=*/9);
      etude::load_pretrained(plain, {.path = rig.saving.dir / "model.pt", .strict = true});
      const etude::Report again = etude::Trainer{
          plain, etude::Sgd{}, etude::ConstantLr{}, etude::OneDevicePolicy{rank.world.device()},
          etude::AmpPolicy{}}.validate(speech_loader(5));
      return {{"during", during},
              {"state", listed(snapshot(model))},
              {"exported", listed(snapshot(plain))},
              {"losses", {summary.valid->metrics.at("loss"), again.metrics.at("loss")}}};
    }));

TEST_CASE("with bf16 working weights, BatchNorm stays fp32 and agrees, and a plain model loads the export",
          "[ranks][two-ranks]") {
  for_each_result(kLowered.run(2, {{"unit", 1500}}), [](const json& result) {
    CHECK(result["during"] == json{true, true});
    CHECK(distance(result["state"], result["exported"]) == 0);
    CHECK(result["losses"][0] == Approx(result["losses"][1].get<double>()).epsilon(1e-3));
  });
}

const RankProgram kMemory(
    "memory", RankProgram::for_each_policy([](const Rank& rank, const std::string& name) {
      support::TensorBytes& meter = support::TensorBytes::install();
      const auto before = static_cast<double>(meter.held());
      torch::nn::Sequential model;
      for (int i = 0; i < 32; ++i) {
        model->push_back(torch::nn::Linear(128, 128));
      }
      const double parameters = 32 * 129 * 128;
      const etude::AnyParallelPolicy policy = rank.policy(name, {{"bucket_mb", 0.07}});
      const etude::MemoryEstimate estimate = policy.estimate_memory(model, rank.world.size());
      double held = 0;
      double peak = 0;
      const AfterUpdate measure{[&](etude::Run& run) {
        held = static_cast<double>(meter.held()) - before;
        peak = static_cast<double>(meter.take_peak()) - before;
        // One rank alone may look at a weight, whether or not that is sharded.
        if (rank.number() == 1 && run.updates() == 1) {
          model->parameters()[8].sum();
        }
      }};
      const auto step = [](torch::nn::Sequential& layers, const Tensor& x) {
        return etude::StepOutput{layers->forward(x).sum()};
      };
      etude::Trainer{etude::with_loss(model, step), etude::AdamW{}, etude::ConstantLr{}, policy, measure}.fit(
          std::vector(24, torch::ones({1, 128})), {.max_epoch = 1, .accum_grad = 2});
      return json{held / parameters, peak / parameters, static_cast<double>(estimate.steady()) / parameters,
                  static_cast<double>(estimate.steady() + estimate.transient) / parameters};
    }));

TEST_CASE("on 4 ranks the stages hold 16, 10, 7 and 4 bytes a parameter, as estimated") {
  const json expected{{"ddp", 16}, {"zero1", 10}, {"zero2", 7}, {"zero3", 4}};
  for (const json& rank : kMemory.run(4, {{"unit", 17000}})) {
    for (const auto& item : expected.items()) {
      const std::vector<double> figures = rank[item.key()];
      CAPTURE(item.key(), figures);
      CHECK(figures[0] == Approx(item.value().get<double>()).epsilon(0.05));
      CHECK(figures[2] == Approx(item.value().get<double>()).epsilon(0.01));
      CHECK(figures[1] == Approx(figures[3]).epsilon(0.1));
    }
  }
}

struct ByRows {
  void bind(const etude::NamedTensors& /*parameters*/) {}
  static std::vector<double> base_rates() { return {1}; }
  void step(const etude::OptimizerStep& /*step*/) {}
};

TEST_CASE("what cannot be sharded is refused, and leaves the module as it was") {
  const Rank alone{etude::World(torch::kCPU), json::object(), {}};
  const auto refusal = [](const etude::AnyParallelPolicy& policy, etude::AnyOptimizer optimizer = etude::Sgd{}) {
    const TempDir dir;
    const auto net = make_net();
    std::string message = refusal_of([&] {
      SavingRig{.saving = {.dir = dir.path()}, .optimizer = std::move(optimizer), .parallel = policy}.fit(
          net, {}, noisy_loader(3));
    });
    CHECK(gap(snapshot(net), snapshot(make_net())) == 0);
    return message;
  };
  CHECK_THAT(refusal(alone.policy("fsdp"), ByRows{}), ContainsSubstring("must be element-wise"));
  CHECK_THAT(refusal(alone.policy("zero3", {{"working_dtype", "bf16"}})), ContainsSubstring("add an AmpPolicy"));
  CHECK_THAT(refusal(alone.policy("fsdp", {{"units", {{"types", {"Block"}}}}})), ContainsSubstring("first (Linear)"));
  CHECK_THAT(refusal(etude::FsdpPolicy{alone.world, {etude::FsdpStrategy::hybrid_shard, 2}}),
             ContainsSubstring("must divide"));
  CHECK_THAT(refusal_of([&] { etude::DeepSpeedLikePolicy{alone.world, {.stage = 2, .offload_weights = true}}; }),
             ContainsSubstring("unless the stage is 3"));
}

const RankProgram kOffload("offload", [](const Rank& rank) {
  json all;
  for (const json& options : json::parse(R"([{"stage": 0}, {"stage": 1, "offload_optimizer": true, "overlap": false},
      {"stage": 3, "offload_optimizer": true, "prefetch": false, "persistent_below": 9},
      {"stage": 3, "offload_optimizer": true, "offload_weights": true, "overlap": false}])")) {
    const auto net = make_net();
    SavingRig rig = rank.rig("zero" + options["stage"].dump(), options);
    rig.optimizer = etude::Sgd{{.momentum = 0.9}};
    rig.fit(net, {.max_epoch = 2, .accum_grad = 2, .grad_clip = 0.3}, noisy_loader(20));
    all.push_back(weights_of(net));
  }
  return all;
});

TEST_CASE("offloading, overlap, prefetching and persistence change no result", "[ranks][two-ranks]") {
  const json all = kOffload.run(2)[0];
  for (const json& weights : all) {
    CHECK(distance(weights, all[0]) < 1e-6);
  }
}

}  // namespace
}  // namespace testing
