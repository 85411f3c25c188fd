// The CUDA allocator's figures and cache.
#pragma once

#include <c10/core/Device.h>

#include <optional>

#include "etude/core/report.hpp"
#include "etude/core/version.hpp"

namespace etude {

/// What LibTorch's allocator holds on a GPU, without waiting for it. For any other device there is nothing.
std::optional<GpuMemory> gpu_memory(at::Device device);

/// Gives a GPU's unused blocks back to the driver, as `torch.cuda.empty_cache` does.
void empty_gpu_cache(at::Device device);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/core/detail/gpu_memory_impl.hpp"
#endif
