// The CPU's back end: the row kernels, compiled for each instruction set.
#pragma once

#include <c10/util/Half.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "etude/kernels/detail/cpu/dispatch.hpp"
#include "etude/kernels/detail/tasks.hpp"

namespace etude::detail::kernels {

template <class Task>
using RowKernel = void (*)(const Task& task, std::int64_t row, std::int64_t part);

struct CpuKernels {
  RowKernel<ActivationTask> activation;
  RowKernel<ActivationTask> activation_backward;
  RowKernel<LayerNormTask> layer_norm;
  RowKernel<LayerNormTask> layer_norm_backward;
  RowKernel<SoftmaxTask> softmax;
  RowKernel<SoftmaxTask> softmax_backward;
  RowKernel<GateTask> gate;
  RowKernel<GateTask> glu_backward;
  RowKernel<DepthwiseTask> depthwise;
  RowKernel<DepthwiseTask> depthwise_weight_backward;
  RowKernel<PatchTask> unfold;
  RowKernel<PatchTask> fold;
  void (*transpose)(const Array& to, const Array& from, std::int64_t rows, std::int64_t columns);
};

/// An operand or the result of a product. One of its strides is 1.
struct Matrix {
  void* data;
  std::int64_t row_stride;
  std::int64_t column_stride;
  Dtype dtype = Dtype::float32;

  Matrix t() const { return {data, column_stride, row_stride, dtype}; }

  Matrix from(std::int64_t row, std::int64_t column) const {
    const std::int64_t bytes = ((row * row_stride) + (column * column_stride)) * (dtype == Dtype::float32 ? 4 : 2);
    return {static_cast<char*>(data) + bytes, row_stride, column_stride, dtype};
  }
};

inline constexpr std::int64_t kTileColumns = 64;

/// Where an operand is packed to. There is room for its lines and its words to be rounded up to whole vectors.
struct Packed {
  float* data;
  std::int64_t lines;
  std::int64_t words;
  std::int64_t stride;
};

#ifdef __x86_64__
inline const bool kHasBfloat16 = [] {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx512bf16");
}();
#endif

#define ETUDE_KERNEL_SOURCE "etude/kernels/detail/cpu/kernels.inc"
#include "etude/kernels/detail/cpu/instruction_sets.inc"

inline const CpuKernels& cpu_kernels() { return ETUDE_FOR_THIS_PROCESSOR(kKernels); }

/// The number of parts that rows are run in. It follows from their size alone, so sums do not depend on the threads.
inline std::int64_t parts_for(std::int64_t rows, std::int64_t width) {
  return std::clamp<std::int64_t>(std::min(rows, rows * width / at::internal::GRAIN_SIZE), 1, 64);
}

template <class Task>
void for_rows(RowKernel<Task> CpuKernels::* name, const Task& task, std::int64_t rows, std::int64_t width) {
  const std::int64_t parts = parts_for(rows, width);
  parallel_for(parts, at::internal::GRAIN_SIZE, [&, kernel = cpu_kernels().*name](std::int64_t part) {
    for (std::int64_t row = rows * part / parts, end = rows * (part + 1) / parts; row < end; ++row) {
      kernel(task, row, part);
    }
  });
}

}  // namespace etude::detail::kernels
