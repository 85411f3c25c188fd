// TorchScript's fuser, which is on by default on a GPU, reads weights by their pointers.
#include <torch/csrc/jit/tensorexpr/kernel.h>
#include <torch/script.h>

#include "etude/loop/guard/script_executor.hpp"
#include "support/ranks.hpp"

namespace testing {
namespace {

/// One element-wise expression over the weights of five modules.
torch::jit::Module fusible_net(torch::Device device) {
  torch::manual_seed(1);
  torch::jit::Module whole("Whole");
  for (const char* name : {"a", "b", "c", "d", "e"}) {
    torch::jit::Module layer("Layer");
    layer.register_parameter("w", torch::randn({4}).to(device).requires_grad_(), false);
    layer.define("def forward(self, x):\n  return torch.tanh(x * self.w + 1)\n");
    whole.register_module(name, layer);
  }
  whole.register_attribute("training", c10::BoolType::get(), true);
  whole.define(
      "def forward(self, x):\n  return "
      "self.e.forward(self.d.forward(self.c.forward(self.b.forward(self.a.forward(x)))))\n");
  return whole;
}

/// In a process of its own, since it changes the fuser's settings, and a read of an absent weight would end it.
const ChildProgram kFusing("fusing", [](const json& job) {
  const torch::Device device(job["device"].get<std::string>());
  torch::jit::overrideCanFuseOnCPU(true);
  torch::jit::tensorexpr::getTEMustUseLLVMOnCPU() = false;  // not every build has LLVM
  const std::vector<Batch> batches = make_batches({3, 3, 3, 3, 3});
  const auto step = [](torch::jit::Module& module, const Batch& batch) {
    return etude::StepOutput{torch::mse_loss(module.forward({batch.x}).toTensor().sum(1, true), batch.y), batch.size()};
  };
  const auto fuses = [&](torch::jit::Module module) {
    const torch::NoGradGuard no_grad;
    for (const Batch& batch : batches) {
      step(module, batch.to(device));
    }
    return torch::jit::lastExecutedOptimizedGraph()->toString().find("TensorExprGroup") != std::string::npos;
  };
  json results;
  for (const int stage : {0, 3}) {
    const torch::jit::Module module = fusible_net(device);
    const bool before = !job["has run"] || fuses(module);
    etude::Trainer{etude::with_loss(module, step), etude::Sgd{}, etude::ConstantLr{},
                   etude::DeepSpeedLikePolicy(etude::World(device), {.stage = stage, .units = {.types = {"Layer"}}})}
        .fit(batches, batches, {.max_epoch = 2});
    results.push_back({{"weights", weights_of(module)}, {"fuses", before && (stage == 0 || fuses(module))}});
  }
  return results;
});

TEST_CASE("a TorchScript module that the fuser would take trains at stage 3, and is fused again afterwards",
          "[device]") {
  const json outcome = kFusing.run({{"device", each_device().str()}, {"has run", GENERATE(false, true)}});
  INFO(outcome.dump());
  REQUIRE(outcome["status"] == 0);
  const json& results = outcome["result"];
  CHECK(distance(results[1]["weights"], results[0]["weights"]) < 1e-5);
  CHECK(results[1]["fuses"] == true);
}

}  // namespace
}  // namespace testing
