// Keeps TorchScript's executor from rewriting a model where that would change a run's result.
#pragma once

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <array>
#include <set>
#include <span>
#include <vector>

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
inline void forget_script_plans(const Components& components) {
  const std::optional<torch::jit::Module>& script = components.module.script({});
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
  components.precision.forward(components.world.device(), [&] {
    for (torch::jit::GraphFunction* function : functions) {
      function->get_executor().debugFlushCompilationCache();
    }
    return StepOutput{};
  });
}

/// One of the executor's switches.
struct ScriptSwitch {
  bool (*get)();
  void (*set)(bool);
};

/// Turns some of the executor's switches off for a scope. Plans that were made under other settings are forgotten.
class ScriptSwitchesOff {
 public:
  ScriptSwitchesOff(const Components& components, std::span<const ScriptSwitch> switches)
      : components_(components), switches_(switches) {
    forget_script_plans(components_);
    for (const ScriptSwitch& each : switches_) {
      before_.push_back(each.get());
      each.set(false);
    }
  }

  ScriptSwitchesOff(const ScriptSwitchesOff&) = delete;
  ScriptSwitchesOff& operator=(const ScriptSwitchesOff&) = delete;

  ~ScriptSwitchesOff() {
    for (std::size_t i = 0; i < switches_.size(); ++i) {
      switches_[i].set(before_[i]);
    }
    forget_script_plans(components_);
  }

 private:
  const Components& components_;
  std::span<const ScriptSwitch> switches_;
  std::vector<bool> before_;
};

/// A fused kernel reads a weight by its pointer, so a sharded weight would not be gathered. The switches are the
/// process's, since a backward pass on a GPU compiles on a thread of its own.
inline constexpr std::array kScriptFusion{ScriptSwitch{torch::jit::canFuseOnCPU, torch::jit::overrideCanFuseOnCPU},
                                          ScriptSwitch{torch::jit::canFuseOnGPU, torch::jit::overrideCanFuseOnGPU}};

/// The executor runs a method as written at first, and then with other formulas for its gradients, so a resumed run
/// would round differently from an unbroken run. The switch is this thread's.
inline constexpr std::array kScriptOptimization{
    ScriptSwitch{torch::jit::getGraphExecutorOptimize, torch::jit::setGraphExecutorOptimize}};

}  // namespace etude::detail
