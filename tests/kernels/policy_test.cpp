// KernelPolicy on models that know nothing of it.
#include <thread>

#include "support/operators.hpp"
#include "support/ranks.hpp"

namespace testing {
namespace {

using Call = std::function<Tensor(const Tensors&)>;

struct Intercepted {
  std::string runs_as;
  bool needs_tiles;
  std::vector<Lengths> sizes;
  Call call;
};

std::vector<Intercepted> intercepted_calls() {
  using T = const Tensors&;
  const Lengths heads{2, 3, 20, 16};
  const Tensor seen = torch::arange(20) < 17;
  return {
      {"linear", true, {{3, 21, 50}, {70, 50}, {70}}, [](T x) { return torch::linear(x[0], x[1], x[2]); }},
      {"linear", true, {{3, 21, 50}, {50, 70}}, [](T x) { return x[0].contiguous().matmul(x[1]); }},
      {"linear", true, {{63, 50}, {50, 70}, {70}}, [](T x) { return torch::addmm(x[2], x[0], x[1]); }},
      {"linear", true, {{63, 50}, {50, 70}, {63, 1}}, [](T x) { return torch::addmm(x[2], x[0], x[1], 0.5, -2); }},
      {"bmm", true, {{2, 2, 63, 50}, {2, 2, 70, 50}}, [](T x) { return x[0].matmul(x[1].mT()); }},
      {"bmm", true, {{2, 63, 50}, {2, 50, 70}, {70}}, [](T x) { return torch::baddbmm(x[2], x[0], x[1], 1, 0.5); }},
      {"conv2d", true, {{2, 5, 30}, {64, 5, 3}, {64}}, [](T x) { return torch::conv1d(x[0], x[1], x[2], 2, 1); }},
      {"conv2d", true, {{2, 20, 30}, {64, 20, 1}}, [](T x) { return torch::conv1d(x[0], x[1]); }},
      {"conv2d", true, {{2, 3, 15, 9}, {128, 3, 3, 3}, {128}}, [](T x) { return torch::conv2d(x[0], x[1], x[2], 2); }},
      {"conv2d",
       true,
       {{2, 15, 9, 3}, {128, 3, 3, 3}},
       [](T x) { return torch::conv2d(x[0].contiguous().permute({0, 3, 1, 2}), x[1], {}, 2); }},
      {"depthwise_conv1d",
       true,
       {{2, 20, 30}, {20, 1, 5}, {20}},
       [](T x) { return torch::conv1d(x[0], x[1], x[2], 1, 2, 1, 20); }},
      {"dropout_add_layer_norm",
       false,
       {{2, 7, 30}, {30}, {30}},
       [](T x) { return torch::layer_norm(x[0], {30}, x[1], x[2]); }},
      {"attention",
       true,
       {heads, heads, heads},
       [=](T x) {
         const auto split = [](const Tensor& y) { return y.transpose(1, 2).contiguous().transpose(1, 2); };
         return torch::scaled_dot_product_attention(split(x[0]), split(x[1]), x[2].contiguous(), seen.unsqueeze(0));
       }},
      {"attention",
       true,
       {heads, heads, heads},
       [](T x) {
         return torch::scaled_dot_product_attention(x[0].contiguous(), x[1].contiguous(), x[2].contiguous(), {}, 0,
                                                    true, 0.1);
       }},
      {"attention",
       true,
       {{2, 20, 3, 16}},
       [=](T x) {
         const Tensor split = x[0].contiguous().transpose(1, 2);
         return torch::scaled_dot_product_attention(split, split, split, seen.expand({3, 20, 20}));
       }},
      {"bias_activation", false, {{2, 7, 30}}, [](T x) { return torch::silu(x[0].contiguous()); }},
      {"linear",
       true,
       {{3, 21, 50}, {70, 50}, {70}},
       [](T x) { return torch::nn::functional::linear(x[0], x[1], x[2]); }},
      // These stay LibTorch's.
      {"", false, {{2, 3, 15, 9}, {128, 3, 3, 3}}, [](T x) { return torch::conv2d(x[0], x[1]); }},
      {"", false, {{2, 3, 15, 9}, {16, 3, 3, 3}}, [](T x) { return torch::conv2d(x[0], x[1], {}, 2); }},
      {"", false, {{3, 50}, {70, 50}}, [](T x) { return torch::linear(x[0], x[1]); }},
      {"", false, {{2, 5, 30}, {64, 5, 3}}, [](T x) { return torch::conv1d(x[0], x[1], {}, 1, Lengths{0}, 2); }},
      {"", false, {{2, 64, 30}, {64, 64, 3}}, [](T x) { return torch::conv_transpose1d(x[0], x[1]); }},
      {"", false, {{2, 32, 30}, {64, 1, 3}}, [](T x) { return torch::conv1d(x[0], x[1], {}, 1, Lengths{0}, 1, 32); }},
      {"", false, {{2, 7, 30}}, [](T x) { return torch::layer_norm(x[0], {7, 30}); }},
      {"", false, {{2, 7, 30}}, [](T x) { return torch::dropout(x[0], 0.5, /*train=*/false) * 2; }}};
}

TEST_CASE("under the policy, LibTorch's operators give the same values, dtypes and strides", "[rows]") {
  const EachProduct products;
  Draws draws(1);
  const std::vector<Intercepted> calls = intercepted_calls();
  for (std::size_t turn = 0; turn < 4 * calls.size(); ++turn) {
    const Intercepted& c = calls[turn / 4];
    const at::ScalarType dtype = turn % 2 == 0 ? at::kFloat : at::kBFloat16;
    CAPTURE(turn / 4, dtype);
    Tensors inputs;
    for (const Lengths& sizes : c.sizes) {
      inputs.push_back(draws.values(sizes).detach().requires_grad_());
    }
    const auto run = [&](bool enabled) {
      const etude::KernelScope scope(enabled);
      const etude::Autocast autocast(torch::kCPU, dtype);
      return c.call(inputs);
    };
    const Tensor plain = run(false);
    const Tensors truth = with_gradients({plain}, inputs);
    const CalledOperators called;
    const Tensor result = run(true);
    CHECK(result.scalar_type() == plain.scalar_type());
    CHECK(result.strides() == plain.strides());
    check_close(truth, with_gradients({result}, inputs), dtype == at::kFloat ? 1e-5 : 2e-2);
    const auto own =
        std::ranges::count_if(CalledOperators::names, [](auto& name) { return name.starts_with("etude::"); });
    const bool taken = !c.runs_as.empty() && (products.tiles || !c.needs_tiles);
    CHECK(own == (taken ? 2 : 0));
    CHECK(CalledOperators::names.contains("etude::" + c.runs_as + "_backward") == taken);
  }
}

TEST_CASE("under the policy, a bias that is added in place is rounded first, and a batch's matmul needs no mm") {
  const EachProduct products;
  const Tensor bias = torch::full({8}, 1 + 0x1p-9);  // which is 1 in bf16
  const auto add = [&](bool enabled) {
    const etude::KernelScope scope(enabled);
    const etude::Autocast autocast(torch::kCPU, at::kBFloat16);
    return torch::full({1, 1, 8}, -1, at::kBFloat16).add_(bias)[0][0][0].item<double>();
  };
  CHECK(add(false) == 0x1p-9);
  CHECK(add(true) == 0);
  if (!products.tiles) {
    WARN("without oneDNN's tiles, the interception of products and convolutions is not tested");
    return;
  }
  const Tensor x = torch::randn({3, 21, 50});
  const Tensor weight = torch::randn({50, 70});
  const etude::KernelScope on;
  const CalledOperators called;
  CHECK(x.matmul(weight).dim() == 3);
  CHECK(!CalledOperators::names.contains("aten::mm"));
}

TEST_CASE("under the policy, what LibTorch allows still works, and what it refuses is still refused") {
  const EachProduct products;
  const Tensor weight = torch::randn({64, 64}).requires_grad_();
  const Tensor frozen = weight.detach();
  const etude::KernelScope on;
  // Each of these writes to a tensor that LibTorch does not keep for backward.
  Tensor x = weight.repeat({2, 1, 1});
  x.add_(torch::linear(x, frozen).relu_());
  Tensor turned = x.mT() * 1;
  turned.add_(torch::linear(turned, weight));
  const Tensor heads = turned.unsqueeze(0) * 0.01;
  const Tensor mask = torch::zeros({64, 64});
  heads.add_(torch::scaled_dot_product_attention(heads, heads.clone(), heads.clone(), mask, 0.1));
  mask.add_(1);
  {
    const etude::Autocast autocast(torch::kCPU, torch::kBFloat16);
    const Tensor codebook = frozen.clone();
    heads.add_(torch::linear(heads, codebook));
    codebook.mul_(0.5);
  }
  const Tensor spread = torch::ones({4, 1, 8}).expand({4, 5, 8});
  CHECK(torch::dropout(spread, 0.5, true).is_contiguous());
  const Tensor dropped = torch::dropout(heads.transpose(1, 3), 0.5, true);
  CHECK(dropped.strides() == heads.transpose(1, 3).strides());
  Tensor in_place = dropped * 1;
  CHECK(torch::dropout_(in_place, 0.5, true).eq(0).to(torch::kFloat).mean().item<double>() ==
        Approx(0.75).margin(0.03));
  in_place.sum().backward();
  CHECK(weight.grad().isfinite().all().item<bool>());

  CHECK_THROWS_AS(torch::linear(x, frozen.to(torch::kBFloat16)), c10::Error);
  CHECK_THROWS_AS(torch::bmm(x, x.repeat({2, 1, 1})), c10::Error);
  CHECK_THROWS_AS(torch::mm(frozen, frozen.slice(0, 1)), c10::Error);
  CHECK_THROWS_AS(torch::dropout(x, 2, true), c10::Error);
  CHECK(torch::mm(frozen.to_sparse(), frozen).allclose(frozen.mm(frozen), 1e-3, 1e-3));
  const c10::InferenceMode inference;
  CHECK(torch::linear(torch::eye(64), frozen).equal(frozen.t()));
}

/// Plain layers, wide enough for the tiles, with a tied weight and a frozen one.
struct PlainLayers : torch::nn::Module {
  explicit PlainLayers(double rate = 0.2) : dropout(rate) {
    torch::manual_seed(1);
    in = register_module("in", torch::nn::Conv1d(4, 64, 3));
    for (int i = 0; i < 3; ++i) {
      layers.emplace_back(register_module(c10::str("layer", i), torch::nn::Linear(64, 64)));
    }
    norm = register_module("norm", torch::nn::LayerNorm(torch::nn::LayerNormOptions({64})));
    layers[1]->weight.requires_grad_(false);
  }

  Tensor block(const Tensor& x) {
    const Tensor hidden = torch::dropout(layers[1](layers[0](x).tanh()), dropout, is_training());
    const Tensor mixed =
        etude::fused::feed_forward(hidden, etude::fused::weights_of(layers[2]), etude::fused::weights_of(layers[0]),
                                   etude::Activation::silu, is_training() ? dropout : 0);
    return norm(x + mixed);
  }

  etude::StepOutput forward(const Batch& batch) {
    const Tensor x = in(batch.x.unsqueeze(2) * torch::linspace(-1, 1, 40)).mT();
    const Tensor y = recomputes ? etude::recompute([this](const Tensor& given) { return block(given); }, x) : block(x);
    return {torch::mse_loss(y.slice(2, 0, 8).mean({1, 2}).unsqueeze(1).to(torch::kFloat), batch.y), batch.size()};
  }

  double dropout;
  bool recomputes = false;
  torch::nn::Conv1d in{nullptr};
  std::vector<torch::nn::Linear> layers;
  torch::nn::LayerNorm norm{nullptr};
};

TEST_CASE("the policy acts in training and validation, on the step's own thread, and leaves nothing behind") {
  const auto is_intercepted = [] {
    const CalledOperators called;
    torch::dropout(torch::ones({3}), 0.5, true);
    return CalledOperators::names.contains("etude::bias_activation");
  };
  const bool enabled = GENERATE(true, false);
  const auto net = make_net();
  std::multiset<bool> modes;
  net->tamper = [&](const Batch&, etude::StepOutput&) {
    CHECK(is_intercepted() == enabled);
    bool elsewhere = true;
    std::thread([&] { elsewhere = is_intercepted(); }).join();
    CHECK(!elsewhere);
    modes.insert(net->is_training());
    if (modes.size() == 3) {
      throw etude::Error("enough");
    }
  };
  Rig rig{.after = {[&](etude::Run&) { CHECK(!is_intercepted()); }},
          .kernels = etude::KernelPolicy{{.enabled = enabled}}};
  CHECK(error_of([&] { rig.fit(net, {.max_epoch = 2}, make_batches({2}), make_batches({2})); }) == "enough");
  CHECK(modes.count(false) == 1);
  CHECK(!is_intercepted());
}

TEST_CASE("without dropout the policy trains as LibTorch does, and recompute draws the same masks again") {
  const EachProduct products;
  const at::ScalarType dtype = GENERATE(at::kFloat, at::kBFloat16, at::kHalf);
  const auto train = [&](bool enabled, double dropout, bool recomputes) {
    const auto net = std::make_shared<PlainLayers>(dropout);
    net->recomputes = recomputes;
    Rig{.amp = {.dtype = dtype, .scaler = {.init_scale = 256}}, .kernels = etude::KernelPolicy{{.enabled = enabled}}}
        .fit(net, {.max_epoch = 2}, make_batches({3, 5, 2}));
    return snapshot(net);
  };
  const etude::NamedTensors plain = train(false, 0, false);
  const double moved = gap(plain, snapshot(std::make_shared<PlainLayers>()));
  CHECK(gap(train(true, 0, false), plain) < moved * (dtype == at::kFloat ? 1e-4 : 0.05));
  for (const bool enabled : {true, false}) {
    CHECK(gap(train(enabled, 0.2, true), train(enabled, 0.2, false)) < moved * (dtype == at::kFloat ? 1e-5 : 0.01));
  }
}

TEST_CASE("plain layers on the kernels train as in one process under each policy, in fp32 and bf16", "[ranks]") {
  const TempDir dir;
  const at::ScalarType dtype = GENERATE(at::kFloat, at::kBFloat16);
  const auto train = [&](const etude::World& world, const std::string& policy) {
    const auto net = std::make_shared<PlainLayers>();
    SavingRig rig =
        Rank{world, {{"unit", 5000}}, dir.path()}.rig(policy, json::object(), c10::str(policy, world.size()));
    rig.amp.dtype = dtype;
    rig.kernels = {};
    rig.fit(net, {.max_epoch = 1, .accum_grad = 2 / world.size()}, make_batches({3, 5, 2, 4}), make_batches({2}));
    return weights_of(net);
  };
  const auto ranks = etude::testing::run_on_ranks(2, [&](const etude::World& world) {
    json results;
    for (const std::string policy : {"ddp", "zero2", "zero3", "fsdp"}) {
      results[policy] = train(world, policy);
    }
    return results;
  });
  const json alone = train(etude::World(torch::kCPU), "ddp");
  const double moved = distance(alone, weights_of(std::make_shared<PlainLayers>()));
  for_each_result(
      ranks, [&](const json& result) { CHECK(distance(result, alone) < moved * (dtype == at::kFloat ? 1e-4 : 0.02)); });
}

TEST_CASE("a TorchScript model runs on the kernels") {
  torch::jit::Module model("Scripted");
  model.register_parameter("weight", torch::ones({4, 4}).requires_grad_(), /*is_buffer=*/false);
  model.define(
      "def forward(self, x):\n  return torch.dropout(torch.layer_norm(x @ self.weight + x, [4]), 0.5, True)\n");
  const auto step = [](torch::jit::Module& module, const Batch& batch) -> etude::StepOutput {
    return {module.forward({batch.x}).toTensor().sin().mean()};
  };
  const CalledOperators called;
  etude::Trainer{etude::with_loss(model, step), etude::Sgd{}, etude::ConstantLr{}, etude::KernelPolicy{}, on_cpu()}.fit(
      make_batches({2, 3, 4, 5}), {.max_epoch = 1});
  CHECK(CalledOperators::names.count("etude::bias_activation_backward") == 4);
  CHECK(CalledOperators::names.count("etude::dropout_add_layer_norm_backward") == 4);
}

TEST_CASE("a run keeps the choice of kernels that it began with") {
  const bool began = GENERATE(true, false);
  const TempDir dir;
  const auto train = [&](const std::string& folder, bool enabled, std::int64_t stop) {
    const auto net = std::make_shared<PlainLayers>();
    SavingRig rig{.saving = {.dir = dir / folder},
                  .after = preempt_at(stop),
                  .kernels = etude::KernelPolicy{{.enabled = enabled}}};
    rig.fit(net, {.max_epoch = 2}, make_batches({3, 5, 2}));
    CHECK(rig.warnings().empty());
    CHECK(rig.kernels.enabled() == (folder == "other" ? !began : began));
    CHECK((rig.log.text().find("goes on so") != std::string::npos) == (enabled != rig.kernels.enabled()));
    return snapshot(net);
  };
  const etude::NamedTensors unbroken = train("unbroken", began, -1);
  CHECK(gap(train("other", !began, -1), unbroken) > 1e-4);
  train("broken", began, 2);
  train("broken", !began, 4);
  CHECK(gap(train("broken", !began, -1), unbroken) == 0);
}

}  // namespace
}  // namespace testing
