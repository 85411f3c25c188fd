// LibTorch's global and per-thread settings, and the module's mode: borrowed for a run and then put back.
#pragma once

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "etude/core/detail/run_context.hpp"
#include "etude/core/module_view.hpp"
#include "etude/loop/shared_setting.hpp"

namespace etude::detail {

class DeterministicAlgorithms {
 public:
  DeterministicAlgorithms() { at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false); }
  DeterministicAlgorithms(const DeterministicAlgorithms&) = delete;
  DeterministicAlgorithms& operator=(const DeterministicAlgorithms&) = delete;
  ~DeterministicAlgorithms() { at::globalContext().setDeterministicAlgorithms(was_on_, was_warn_only_); }

 private:
  bool was_on_ = at::globalContext().deterministicAlgorithms();
  bool was_warn_only_ = at::globalContext().deterministicAlgorithmsWarnOnly();
};

class TorchState {
 public:
  TorchState(at::Device device, bool deterministic) : device_guard_(device) {
    borrow(at::kCPU);
    if (!device.is_cpu()) {
      borrow(device);
    }
    if (deterministic) {
      deterministic_.emplace();
    }
  }
  TorchState(const TorchState&) = delete;
  TorchState& operator=(const TorchState&) = delete;

  ~TorchState() {
    for (auto& [generator, state] : generators_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  }

  /// Seeds the run's generator on the CPU, and the default generator of a GPU.
  void seed(std::uint64_t seed) {
    for (auto& [generator, state] : generators_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_current_seed(seed);
    }
  }

 private:
  void borrow(at::Device device) {
    at::Generator generator = default_generator(device);
    const std::scoped_lock lock(generator.mutex());
    generators_.emplace_back(generator, generator.get_state());
  }

  c10::DeviceGuard device_guard_;
  std::optional<SharedSetting<DeterministicAlgorithms>> deterministic_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

/// Holds a module in training or evaluation mode for a scope.
class ModeScope {
 public:
  ModeScope(ModuleView module, bool training) : module_(std::move(module)), before_(module_.modes()) {
    module_.train(training);  // also if it is in that mode, since a module may override it to keep a part frozen
    // A module that was in training mode already keeps the parts that its owner has put in evaluation mode.
    if (training && before_.front()) {
      std::vector<bool> modes = module_.modes();
      for (std::size_t i = 0; i < std::min(modes.size(), before_.size()); ++i) {
        modes[i] = modes[i] && before_[i];
      }
      module_.set_modes(modes);
    }
  }
  ModeScope(const ModeScope&) = delete;
  ModeScope& operator=(const ModeScope&) = delete;
  ~ModeScope() { module_.set_modes(before_); }

 private:
  ModuleView module_;
  std::vector<bool> before_;
};

}  // namespace etude::detail
