// A CUDA device in host memory, for a LibTorch that has no CUDA. It is slow to compile: include it in one file.
#pragma once

#include <torch/version.h>

#include "etude/core/error.hpp"
#include "etude/testing/gpu_counter.hpp"

#if (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14) && !__has_include(<c10/cuda/impl/cuda_cmake_macros.h>)
#define ETUDE_SIMULATES_GPU 1
#include "etude/testing/detail/simulated_gpu/install.hpp"
#else
#define ETUDE_SIMULATES_GPU 0
#endif

namespace etude::testing {

/// Makes `cuda:0` a device whose operators the CPU computes. LibTorch and etude then take their CUDA paths: autocast's
/// policy, the choice of attention's kernel, pinned memory, streams, etude's own kernels and CUDA graphs. The device
/// refuses mixed devices, and the dtypes and strides that CUDA's kernels refuse. A GpuCounter counts its work.
///
/// Fresh memory holds NaN. Attention is flash or memory-efficient where an H100 without cuDNN's attention would choose
/// that. etude's kernels run from the sources that NVRTC compiles. A CUDA graph freezes addresses and host values,
/// refuses waits and pageable copies, and throws if a replay uses freed memory. `gpu_memory` has no figures.
///
/// All work is done when its call returns, so a race between streams goes unseen. There is no NCCL, no cuDNN for
/// recurrent networks or attention, and no sparse tensor. Random numbers and rounding differ from a real GPU's.
class SimulatedGpu {
 public:
  /// Whether this LibTorch can have one: a CPU-only build, of version 2.14 or later.
  static constexpr bool available() { return ETUDE_SIMULATES_GPU != 0; }

  /// Adds the device for the rest of the process. Call it before anything else uses LibTorch, which looks for CUDA only
  /// once. Throws Error if it is too late, or if the simulator is not available.
  static void install() {
#if ETUDE_SIMULATES_GPU
    detail::simulated::install();
#else
    throw Error("a simulated GPU needs a CPU-only LibTorch 2.14 or later: build against one");
#endif
  }

  /// While this is on, large convolutions, attention and 16-bit products give zeros. That is for counting quickly.
  static void skip_large_products([[maybe_unused]] bool on) {
#if ETUDE_SIMULATES_GPU
    detail::simulated::skips_large_products = on;
#endif
  }
};

}  // namespace etude::testing
