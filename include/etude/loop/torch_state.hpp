// LibTorch's global and per-thread settings, borrowed for a run and then put back.
#pragma once

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <torch/types.h>

#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

namespace etude::detail {

class TorchState {
 public:
  TorchState(at::Device device, bool deterministic)
      : device_guard_(device),
        was_deterministic_(at::globalContext().deterministicAlgorithms()),
        was_warn_only_(at::globalContext().deterministicAlgorithmsWarnOnly()),
        deterministic_(deterministic) {
    borrow(at::kCPU);
    if (!device.is_cpu()) {
      borrow(device);
    }
    if (deterministic) {
      at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
    }
  }
  TorchState(const TorchState&) = delete;
  TorchState& operator=(const TorchState&) = delete;

  ~TorchState() {
    if (deterministic_) {
      at::globalContext().setDeterministicAlgorithms(was_deterministic_, was_warn_only_);
    }
    for (auto& [generator, state] : generators_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  }

  /// Seeds the default generators of the CPU and of this device.
  void seed(std::uint64_t seed) {
    for (auto& [generator, state] : generators_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_current_seed(seed);
    }
  }

 private:
  void borrow(at::Device device) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    generators_.emplace_back(generator, generator.get_state());
  }

  c10::DeviceGuard device_guard_;
  bool was_deterministic_;
  bool was_warn_only_;
  bool deterministic_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace etude::detail
