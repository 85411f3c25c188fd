// The devices that the tests of the GPU's code run on, and a check that the host does not wait for them.
#pragma once

#include <ATen/record_function.h>

#include <cstdlib>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "etude/core/detail/device.hpp"
#include "support/testing.hpp"

#if ETUDE_HAS_CUDA
#include <c10/cuda/CUDAFunctions.h>
#endif

namespace testing {

/// Skips the test where there is no GPU.
inline torch::Device gpu() {
  if (!torch::cuda::is_available()) {
    SKIP("this test needs a CUDA device");
  }
  return torch::kCUDA;
}

/// What ETUDE_TEST_DEVICE names, or the CPU.
inline torch::Device chosen_device() {
  const char* name = std::getenv("ETUDE_TEST_DEVICE");
  return {name != nullptr ? name : "cpu"};
}

/// The test runs on the CPU, and again on a GPU if there is one.
inline torch::Device each_device() {
  return torch::cuda::is_available() && GENERATE(false, true) ? torch::kCUDA : torch::kCPU;
}

/// While the result lives, the loop takes a GPU's branches on this device, also if it is the CPU.
inline auto as_on_a_gpu(torch::Device device) {
  return etude::detail::ScopedValue(etude::detail::cpu_is_asynchronous, device.is_cpu());
}

/// Finds calls that make the host wait for a stream. On a GPU, LibTorch throws at them, but lets a wait for an event
/// pass. On the CPU, this lists the operators that would have waited.
class WaitCheck {
 public:
  explicit WaitCheck(torch::Device device)
      : device_(device),
        handle_(
            at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::FUNCTION}))) {
    found.clear();
  }

  WaitCheck(const WaitCheck&) = delete;
  WaitCheck& operator=(const WaitCheck&) = delete;

  ~WaitCheck() {
    forbid(false);
    at::removeCallback(handle_);
  }

  void forbid(bool on) const {
    listing = on && device_.is_cpu();
#if ETUDE_HAS_CUDA
    using Mode = c10::cuda::SyncDebugMode;
    c10::cuda::warning_state().set_sync_debug_mode(on && device_.is_cuda() ? Mode::L_ERROR : Mode::L_DISABLED);
#endif
  }

  static inline thread_local std::vector<std::string> found;

 private:
  /// Only the outermost operator counts: the CPU's kernels read values where a GPU's do not.
  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
    static const std::set<std::string> waiting{"aten::item", "aten::is_nonzero", "aten::nonzero", "aten::equal"};
    if (depth++ == 0 && listing && waiting.contains(call.name())) {
      found.emplace_back(call.name());
    }
    return nullptr;
  }

  static void leave(const at::RecordFunction& /*call*/, at::ObserverContext* /*context*/) { --depth; }

  static inline thread_local int depth = 0;
  static inline thread_local bool listing = false;
  torch::Device device_;
  at::CallbackHandle handle_;
};

}  // namespace testing
