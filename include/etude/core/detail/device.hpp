// Tells a device whose work the host only queues from one whose work is done when a call returns.
#pragma once

#include <c10/core/Device.h>

namespace etude::detail {

/// The tests set this, to run the code for a GPU on the CPU.
inline thread_local bool cpu_is_asynchronous = false;

/// Whether reading a value from this device would make the host wait.
inline bool is_asynchronous(at::Device device) { return !device.is_cpu() || cpu_is_asynchronous; }

}  // namespace etude::detail
