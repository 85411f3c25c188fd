// Chooses the CPU's kernels, and runs them on LibTorch's threads.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/Version.h>
#include <torch/types.h>

#include "etude/detail/core/device.hpp"
#include "etude/detail/loss/cpu_kernels.hpp"

namespace etude::detail::loss {

/// Other devices and dtypes go through ATen's operators.
inline bool has_cpu_kernels(const at::Tensor& values) {
  return values.is_cpu() && !is_asynchronous(values.device()) && values.scalar_type() == at::kFloat;
}

/// Those of the instruction set that LibTorch has chosen for this processor, which ATEN_CPU_CAPABILITY can lower.
inline const CpuKernels& cpu_kernels() {
#ifdef __x86_64__
  static const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") {
    return avx512::kKernels;
  }
  if (capability == "AVX2") {
    return avx2::kKernels;
  }
#endif
  return baseline::kKernels;
}

/// Calls `work(i)` for each i below `count`, where each call costs about as much as `cost` elements of an operator.
/// `at::parallel_for` is inline, and would use one thread in a program that is compiled without OpenMP.
inline void parallel_for(std::int64_t count, std::int64_t cost, c10::function_ref<void(std::int64_t)> work) {
  const at::Tensor indices = at::arange(count, at::kLong);
  const auto loop = [&](char** data, const std::int64_t* /*strides*/, std::int64_t size, std::int64_t /*one*/) {
    const std::int64_t first = *reinterpret_cast<const std::int64_t*>(data[0]);
    for (std::int64_t i = first; i < first + size; ++i) {
      work(i);
    }
  };
  at::TensorIteratorConfig().add_input(indices).build().for_each(loop, 1 + (at::internal::GRAIN_SIZE / (cost + 1)));
}

}  // namespace etude::detail::loss
