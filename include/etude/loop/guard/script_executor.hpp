// Keeps TorchScript's executor from rewriting a model where that would change a run's result.
#pragma once

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <optional>
#include <set>

#include "etude/loop/bind/components.hpp"
#include "etude/loop/shared_setting.hpp"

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

/// Turns one of the executor's switches off for a scope.
template <auto kGet, auto kSet>
class ScriptSwitchOff {
 public:
  ScriptSwitchOff() { kSet(false); }
  ScriptSwitchOff(const ScriptSwitchOff&) = delete;
  ScriptSwitchOff& operator=(const ScriptSwitchOff&) = delete;
  ~ScriptSwitchOff() { kSet(before_); }

 private:
  bool before_ = kGet();
};

/// A fused kernel reads a weight by its pointer, so a sharded weight would not be gathered. The switches are the
/// process's, since a backward pass on a GPU compiles on a thread of its own.
struct NoScriptFusion {
  SharedSetting<ScriptSwitchOff<torch::jit::canFuseOnCPU, torch::jit::overrideCanFuseOnCPU>> cpu;
  SharedSetting<ScriptSwitchOff<torch::jit::canFuseOnGPU, torch::jit::overrideCanFuseOnGPU>> gpu;
};

/// The executor runs a method as written at first, and then with other formulas for its gradients, so a resumed run
/// would round differently from an unbroken run. The switch is this thread's.
using NoScriptOptimization =
    ScriptSwitchOff<torch::jit::getGraphExecutorOptimize, torch::jit::setGraphExecutorOptimize>;

/// Holds some switches for a scope. Plans that were made under other settings are forgotten.
template <class Switches>
class ScriptSettings {
 public:
  explicit ScriptSettings(const Components& components) : components_(components) {
    forget_script_plans(components_);
    switches_.emplace();
  }

  ScriptSettings(const ScriptSettings&) = delete;
  ScriptSettings& operator=(const ScriptSettings&) = delete;

  ~ScriptSettings() {
    switches_.reset();
    forget_script_plans(components_);
  }

 private:
  const Components& components_;
  std::optional<Switches> switches_;
};

}  // namespace etude::detail
