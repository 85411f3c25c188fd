// What a run has of its own, where LibTorch or a kernel would otherwise use the whole process's.
#pragma once

#include <ATen/Context.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>
#include <optional>

namespace etude::detail {

struct DeviceNotes;

/// LibTorch hands a thread's "debug info" on to the threads that work for it: autograd's, and those of TorchScript's
/// `fork`. A `thread_local` would not reach those threads.
struct RunContext final : c10::DebugInfoBase {
  /// LibTorch keeps this slot for its tests.
  static c10::DebugInfoKind slot() { return c10::DebugInfoKind::TEST_INFO_2; }

  /// Null outside `fit` and `validate`.
  static const RunContext* current() { return dynamic_cast<const RunContext*>(c10::ThreadLocalDebugInfo::get(slot())); }

  /// The CPU's generator; nothing if the run uses the process's.
  std::optional<at::Generator> generator;
  std::shared_ptr<DeviceNotes> notes;
};

/// The generator from which this thread's random operators draw on a device, unless they are given another.
inline at::Generator default_generator(at::Device device) {
  const RunContext* run = device.is_cpu() ? RunContext::current() : nullptr;
  return run != nullptr && run->generator ? *run->generator : at::globalContext().defaultGenerator(device);
}

}  // namespace etude::detail
