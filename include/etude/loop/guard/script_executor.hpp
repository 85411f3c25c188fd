// Keeps TorchScript's executor from rewriting a model where that would change a run's result.
#pragma once

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <set>
#include <utility>

#include "etude/loop/bind/components.hpp"

#if __has_include(<torch/csrc/jit/codegen/fuser/interface.h>)
#include <torch/csrc/jit/codegen/fuser/interface.h>
#else
// LibTorch 2.4 has these, but not their header.
namespace torch::jit {
TORCH_API bool canFuseOnCPU();
TORCH_API bool canFuseOnGPU();
TORCH_API void overrideCanFuseOnCPU(bool value);
TORCH_API void overrideCanFuseOnGPU(bool value);
}  // namespace torch::jit
#endif

namespace etude::detail {

/// A method keeps the execution plan from its first run, one plan for each state of autocast.
inline void forget_script_plans(const ModuleView& root, const Precision& precision, at::Device device) {
  const std::optional<torch::jit::Module>& script = root.script({});
  if (!script || !torch::jit::getExecutorMode()) {
    return;
  }
  std::set<torch::jit::GraphFunction*> functions;
  for (const torch::jit::Module& module : script->modules()) {
    for (const torch::jit::Method& method : module.get_methods()) {
      functions.insert(torch::jit::tryToGraphFunction(method.function()));
    }
  }
  functions.erase(nullptr);
  precision.forward(device, [&] {
    for (torch::jit::GraphFunction* function : functions) {
      function->get_executor().debugFlushCompilationCache();
    }
    return StepOutput{};
  });
}

/// A fused kernel reads a weight by its pointer, so a sharded weight would not be gathered. The switches are the
/// process's, since a backward pass on a GPU compiles on a thread of its own.
class NoScriptFusion {
 public:
  NoScriptFusion(ModuleView module, const Precision& precision, at::Device device)
      : module_(std::move(module)), precision_(precision), device_(device) {
    forget_script_plans(module_, precision_, device_);
    torch::jit::overrideCanFuseOnCPU(false);
    torch::jit::overrideCanFuseOnGPU(false);
  }

  NoScriptFusion(const NoScriptFusion&) = delete;
  NoScriptFusion& operator=(const NoScriptFusion&) = delete;

  ~NoScriptFusion() {
    torch::jit::overrideCanFuseOnCPU(fused_on_cpu_);
    torch::jit::overrideCanFuseOnGPU(fused_on_gpu_);
    forget_script_plans(module_, precision_, device_);
  }

 private:
  ModuleView module_;
  const Precision& precision_;
  at::Device device_;
  bool fused_on_cpu_ = torch::jit::canFuseOnCPU();
  bool fused_on_gpu_ = torch::jit::canFuseOnGPU();
};

/// The executor runs a method as written at first, and then with other formulas for its gradients, so a resumed run
/// would round differently from an unbroken run. The switch is this thread's.
class NoScriptOptimization {
 public:
  NoScriptOptimization(ModuleView module, const Precision& precision, at::Device device)
      : module_(std::move(module)), precision_(precision), device_(device) {
    forget_script_plans(module_, precision_, device_);
    torch::jit::setGraphExecutorOptimize(false);
  }

  NoScriptOptimization(const NoScriptOptimization&) = delete;
  NoScriptOptimization& operator=(const NoScriptOptimization&) = delete;

  ~NoScriptOptimization() {
    torch::jit::setGraphExecutorOptimize(optimized_);
    forget_script_plans(module_, precision_, device_);
  }

 private:
  ModuleView module_;
  const Precision& precision_;
  at::Device device_;
  bool optimized_ = torch::jit::getGraphExecutorOptimize();
};

}  // namespace etude::detail
