// The definitions for etude/core/gpu_memory.hpp.
#pragma once

#include "etude/core/gpu_memory.hpp"

#if ETUDE_HAS_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace etude {

ETUDE_INLINE std::optional<GpuMemory> gpu_memory([[maybe_unused]] at::Device device) {
#if ETUDE_HAS_CUDA
  if (device.is_cuda()) {
    // Entry 0 of each figure is the sum over the allocator's pools.
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(device.index());
    return GpuMemory{.allocated = stats.allocated_bytes[0].current,
                     .peak_allocated = stats.allocated_bytes[0].peak,
                     .reserved = stats.reserved_bytes[0].current,
                     .peak_reserved = stats.reserved_bytes[0].peak};
  }
#endif
  return std::nullopt;
}

ETUDE_INLINE void empty_gpu_cache([[maybe_unused]] at::Device device) {
#if ETUDE_HAS_CUDA
  if (device.is_cuda()) {
    // Without the guard, a rank on another device would open a context on device 0 and take memory there.
    const c10::cuda::CUDAGuard guard(device);
    c10::cuda::CUDACachingAllocator::emptyCache();
  }
#endif
}

}  // namespace etude
