// An exported model with layer drop, stochastic depth, masks and chunks, against PyTorch and under each policy.
#include "support/exported.hpp"
#include "support/graphs.hpp"
#include "support/tape.hpp"

namespace testing {
namespace {

using Submodules = std::vector<std::string>;

std::shared_ptr<HoldsExported> skipping_net() { return std::make_shared<HoldsExported>(exported_fixture("skips.pt2")); }

/// A weight that is stepped without a gradient would shrink.
etude::AdamW decaying_adam() { return etude::AdamW{{.lr = 0.01, .weight_decay = 0.5}}; }

/// The updates of fixtures/make_skips.py, with its seeds or with those of the run.
std::vector<FlatBatch> skipping_batches(bool with_seeds) {
  const etude::WeightsFile file(exported_fixture("skips.safetensors"));
  std::vector<FlatBatch> batches;
  for (std::uint64_t i = 0; i < 12; ++i) {
    const auto input = [&](int place) { return file.read(c10::str("batch.", i % 3, ".", place)); };
    batches.push_back({.inputs = {input(0), input(1)}, .seed = with_seeds ? 1000 + i : 0});
  }
  return batches;
}

TEST_CASE("an exported model makes PyTorch's random choices, and a skipped layer gets no update", "[graphs]") {
  const etude::WeightsFile python(exported_fixture("skips.safetensors"));
  const auto tapes = TapePool::install();
  const auto distance_from_python = [&](const Submodules& recomputed, const Submodules& graphed, bool with_kernels) {
    const auto net = skipping_net();
    net->model->recompute(recomputed);
    net->model->graphed(graphed);
    TapePool::replays = 0;
    Rig{.optimizer = decaying_adam(), .kernels = etude::KernelPolicy{{.enabled = with_kernels}}}.fit(
        net, {.max_epoch = 1, .grad_clip = 0}, skipping_batches(/*with_seeds=*/true));
    CHECK((TapePool::replays > 0) == !graphed.empty());
    const etude::NamedTensors state = etude::ModuleView(net->model).state_dict();
    etude::NamedTensors expected;
    for (const auto& entry : state) {
      expected.emplace_back(entry.first, python.read(entry.first));
    }
    return gap(state, expected);
  };
  for (const std::string layer : {"0", "1", "2"}) {  // each layer has been skipped, and has run
    const auto runs = python.read("encoder.layers." + layer + ".norm.num_batches_tracked").item<std::int64_t>();
    REQUIRE((runs > 1 && runs < 11));
  }
  CHECK(distance_from_python({}, {}, /*with_kernels=*/false) < 1e-5);
  CHECK(distance_from_python({}, {}, /*with_kernels=*/true) < 1e-5);
  for (const std::string name : {"encoder.layers.*", "encoder"}) {
    CHECK(distance_from_python({name}, {}, /*with_kernels=*/false) < 1e-5);
    CHECK(distance_from_python({}, {name}, /*with_kernels=*/false) < 1e-5);
  }
  CHECK(distance_from_python({}, {""}, /*with_kernels=*/false) < 1e-5);
}

TEST_CASE("ranks that skip different layers of an exported model train as one process, and resume exactly", "[ranks]") {
  const TempDir dir;
  const auto train = [&](const etude::World& world, const std::string& policy, const std::string& run, int stop) {
    const auto net = skipping_net();
    net->model->recompute(policy == "fsdp" ? Submodules{"encoder.layers.*"} : Submodules{});
    SavingRig rig = Rank{world, {{"unit", 20}}, dir.path()}.rig(policy, json::object(), policy + run);
    rig.optimizer = decaying_adam();
    rig.after = preempt_at(stop);
    rig.fit(net, {.max_epoch = 1, .accum_grad = 2 / world.size()}, skipping_batches(/*with_seeds=*/false));
    return weights_of(net);
  };
  const auto ranks = etude::testing::run_on_ranks(2, [&](const etude::World& world) {
    json results;
    for (const std::string policy : {"ddp", "zero2", "zero3", "fsdp"}) {
      results[policy]["unbroken"] = train(world, policy, "unbroken", -1);
      train(world, policy, "resumed", 3);
      results[policy]["resumed"] = train(world, policy, "resumed", -1);
    }
    return results;
  });
  const json alone = train(etude::World(torch::kCPU), "ddp", "alone", -1);
  CHECK(distance(alone, weights_of(skipping_net())) > 0.01);
  for_each_result(ranks, [&](const json& result) {
    CHECK(distance(result["unbroken"], alone) < 1e-5);
    CHECK(distance(result["resumed"], result["unbroken"]) == 0);
  });
}

/// The net with only one layer trainable, which is skipped in more than half of the batches.
std::shared_ptr<HoldsExported> net_with_one_trained_layer() {
  auto net = skipping_net();
  for (const auto& entry : net->model->named_parameters()) {
    entry.value().requires_grad_(entry.key().starts_with("encoder.layers.1."));
  }
  return net;
}

/// LibTorch's own loop. The loss always has a gradient there, from a weight that the optimizer does not step.
json one_layer_trained_by_hand(std::size_t accum_grad) {
  const auto net = net_with_one_trained_layer();
  torch::optim::AdamW optimizer(net->parameters(), torch::optim::AdamWOptions(0.01).weight_decay(0.5));
  const Tensor unstepped = net->model->named_parameters()["encoder.output.bias"].requires_grad_();
  const std::vector<FlatBatch> batches = skipping_batches(/*with_seeds=*/true);
  for (std::size_t first = 0; first < batches.size(); first += accum_grad) {
    optimizer.zero_grad();
    Tensor sum = torch::zeros({});
    std::int64_t weight = 0;
    for (const FlatBatch& batch : std::span(batches).subspan(first, accum_grad)) {
      const std::int64_t frames = batch.inputs[0].size(0) * batch.inputs[0].size(1);  // the loss is a mean over frames
      sum = sum + net->forward(batch).loss * frames;
      weight += frames;
    }
    (sum / weight).backward();
    unstepped.mutable_grad().reset();
    optimizer.step();
  }
  return weights_of(net);
}

TEST_CASE("a batch that skips every trainable layer counts in its update, and gives no gradient", "[graphs][ranks]") {
  const TempDir dir;
  const etude::FitOptions options{.max_epoch = 1, .grad_clip = 0, .freeze_batch_norm = false};
  const auto ranks = etude::testing::run_on_ranks(2, [&](const etude::World& world) {
    json results;
    for (const std::string policy : {"ddp", "zero2", "fsdp"}) {
      const auto net = net_with_one_trained_layer();
      SavingRig rig = Rank{world, {{"unit", 20}}, dir.path()}.rig(policy, json::object(), policy);
      rig.optimizer = decaying_adam();
      rig.fit(net, options, skipping_batches(/*with_seeds=*/true));
      results[policy] = weights_of(net);
    }
    return results;
  });
  const json joined = one_layer_trained_by_hand(2);
  for_each_result(ranks, [&](const json& result) { CHECK(distance(result, joined) < 1e-5); });

  const json expected = one_layer_trained_by_hand(1);
  CHECK(distance(expected, weights_of(skipping_net())) > 0.01);
  const auto tapes = TapePool::install();
  for (const auto& [recomputed, graphed] : std::vector<std::pair<Submodules, Submodules>>{
           {{}, {}}, {{"encoder.layers.*"}, {}}, {{"encoder"}, {}}, {{}, {""}}, {{}, {"encoder"}}}) {
    CAPTURE(recomputed, graphed);
    const auto net = net_with_one_trained_layer();
    net->model->recompute(recomputed);
    net->model->graphed(graphed);
    Rig{.optimizer = decaying_adam()}.fit(net, options, skipping_batches(/*with_seeds=*/true));
    CHECK(distance(weights_of(net), expected) < 1e-5);
  }
}

TEST_CASE("an optimizer's update may skip all of its layers, while the loss reaches another optimizer's weight") {
  struct FirstOptimizersTurn : torch::nn::Module {
    explicit FirstOptimizersTurn(const etude::ExportedModule& held) : model(register_module("model", held)) {}
    etude::StepOutput forward(const FlatBatch& batch) {
      etude::manual_seed(batch.seed);
      etude::StepOutput output = model->step(batch.inputs);
      output.optim_idx = 0;
      return output;
    }
    etude::ExportedModule model;
  };
  const auto net = std::make_shared<FirstOptimizersTurn>(net_with_one_trained_layer()->model);
  net->model->named_parameters()[GENERATE("encoder.input.bias", "encoder.output.bias")].requires_grad_();
  Rig{.optimizer =
          etude::Optimizers({{"model.encoder.layers.1"}, decaying_adam()}, etude::OptimizerFor{{"*"}, etude::Sgd{}})}
      .fit(net, {.max_epoch = 1, .grad_clip = 0, .freeze_batch_norm = false}, skipping_batches(/*with_seeds=*/true));
  CHECK(distance(weights_of(net), one_layer_trained_by_hand(1)) < 1e-5);
}

TEST_CASE("a short run does not take a skipped layer for an unused one, and a longer run finds an unused weight") {
  const auto warnings_of = [](std::size_t batches, std::int64_t epochs) {
    const TempDir dir;
    const auto net = skipping_net();
    net->register_parameter("spare", torch::ones({1}));
    std::vector<FlatBatch> data = skipping_batches(/*with_seeds=*/true);
    data.resize(batches);
    SavingRig rig{.saving = {.dir = dir.path()}};
    rig.fit(net, {.max_epoch = epochs}, data);
    return rig.warnings();
  };
  CHECK_THAT(warnings_of(1, 2), !ContainsSubstring("no gradient"));  // each batch skips one of the two heads
  CHECK_THAT(warnings_of(12, 2), ContainsSubstring("no gradient in this epoch: spare."));
}

/// The weights after training on the simulated GPU, with the kernels.
json skipping_on_gpu(const Submodules& graphed) {
  const auto net = skipping_net();
  net->model->graphed(graphed);
  Rig{.optimizer = etude::Sgd{{.lr = 0.01}}, .device = torch::kCUDA, .kernels = {}}.fit(
      net, {.max_epoch = 1}, skipping_batches(/*with_seeds=*/false));
  return weights_of(net);
}

/// How often each chunk size and each layer has come up in so many steps, and the waits for the device.
const ChildProgram kRandomChoices("an exported model's random choices", [](const json& job) {
  const auto net = skipping_net();
  net->to(torch::kCUDA);
  const FlatBatch batch = skipping_batches(/*with_seeds=*/false).front().to(torch::kCUDA);
  const auto steps = [&] {
    for (int i = 0; i < 8; ++i) {
      net->forward(batch).loss.backward();
    }
  };
  etude::manual_seed(1);
  steps();
  json found{{"waits", counts_of(steps).waits}};
  found["eager"] = skipping_on_gpu({});
  const GpuCounts counts = counts_of([&] { found["graphed"] = skipping_on_gpu({""}); });
  found["replays"] = counts.replays;
  const torch::NoGradGuard no_grad;
  const Tensor runs = net->model->named_buffers()["encoder.layers.1.norm.num_batches_tracked"].zero_();
  std::vector<int> chunks(9);
  for (int i = 0; i < job.at("steps"); ++i) {
    ++chunks.at(net->model->forward(batch.inputs).at(1).item<std::int64_t>());
  }
  found["chunks"] = chunks;
  found["runs"] = runs.item<std::int64_t>();
  return found;
});

TEST_CASE("on a GPU, an exported model's random choices keep their distributions and need no wait") {
  constexpr int kSteps = 400;
  const json outcome = run_on_simulated_gpu(kRandomChoices, {{"steps", kSteps}});
  if (outcome.is_null()) {
    SKIP("this LibTorch cannot have a simulated GPU");
  }
  const json& found = outcome.at("result");
  CHECK(found["waits"] == 0);
  CHECK(found["replays"] > 0);
  CHECK(distance(found["graphed"], found["eager"]) < 1e-5);
  const auto is_about = [&](double count, double p) {
    return std::abs(count - (kSteps * p)) < 3.5 * std::sqrt(kSteps * p * (1 - p));
  };
  CHECK(is_about(found["runs"], 0.6 * 0.7));
  CHECK(found["chunks"][0] == 0);
  for (int size = 1; size < 9; ++size) {
    CHECK(is_about(found["chunks"][size], 1.0 / 8));
  }
}

}  // namespace
}  // namespace testing
