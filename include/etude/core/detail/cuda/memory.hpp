// Page-locked host memory, and the size of a GPU's memory. Against a CPU-only LibTorch they do nothing.
#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <memory>

#include "etude/core/gpu_memory.hpp"
#include "etude/core/version.hpp"

#if ETUDE_HAS_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>
#endif

namespace etude::detail {

/// Page-locks host memory while it lives, so that a GPU copies into it at full speed. LibTorch's pinned allocator would
/// round the size up to a power of two. If the driver refuses, copies are only slower.
class Pinning {
 public:
  Pinning([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#if ETUDE_HAS_CUDA
    if (cudaHostRegister(memory, bytes, cudaHostRegisterDefault) == cudaSuccess) {
      registered_ = {memory, [](void* block) { cudaHostUnregister(block); }};
    } else {
      cudaGetLastError();  // clears the error
    }
#endif
  }

 private:
  std::shared_ptr<void> registered_;
};

/// The bytes of a GPU's memory; 0 for any other device.
inline double gpu_capacity([[maybe_unused]] at::Device device) {
  std::size_t total = 0;  // NOLINT(misc-const-correctness): written only in a CUDA build
#if ETUDE_HAS_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    std::size_t available = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&available, &total));
  }
#endif
  return static_cast<double>(total);
}

}  // namespace etude::detail
