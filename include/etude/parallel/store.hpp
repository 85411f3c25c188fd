// Nothing here is public. The benchmarks of commit 5ecd975 include this path, and use these names.
#pragma once

#include "etude/core/gpu_memory.hpp"
#include "etude/core/world.hpp"
#include "etude/detail/comm/store.hpp"

namespace etude::detail {

using etude::gpu_memory;
using Fabric = CommBackend;
inline const Fabric* fabric_of(const World& world) { return backend_of(world); }

}  // namespace etude::detail
