// The output layer's matrix products.
#pragma once

#include <ATen/Parallel.h>
#include <torch/types.h>

#include <algorithm>
#include <cstdint>

#include "etude/detail/loss/cpu_dispatch.hpp"

namespace etude::detail::loss {

/// MKL leaves AVX-512 unused on AMD's processors, and so takes about twice as long there as etude's kernel.
inline bool prefers_own_matmul() {
#ifdef __x86_64__
  return at::hasMKL() && __builtin_cpu_is("amd") && &cpu_kernels() == &avx512::kKernels;
#else
  return false;
#endif
}

/// `matmul` on the CPU's kernel. Each thread takes a part of the result, so the bits do not depend on their number.
inline void own_matmul(const at::Tensor& result, const at::Tensor& start, const at::Tensor& a, const at::Tensor& b) {
  at::Tensor first = result;
  if (!start.is_same(result)) {
    first = start.defined() ? start.clone(at::MemoryFormat::Contiguous) : at::zeros({result.size(1)}, at::kFloat);
    first = first.expand_as(result);
  }
  // A sharded weight is gathered for an operator, and stays whole until one names another weight.
  const at::Tensor gathered = at::alias(b);
  const bool by_rows = result.size(0) >= result.size(1);
  const std::int64_t length = result.size(by_rows ? 0 : 1);
  const std::int64_t parts = std::clamp<std::int64_t>(result.numel() * a.size(1) >> 22, 1, at::get_num_threads());
  parallel_for(parts, at::internal::GRAIN_SIZE, [&](std::int64_t part) {
    const std::int64_t begin = length * part / parts;
    const std::int64_t count = (length * (part + 1) / parts) - begin;
    const std::int64_t row = by_rows ? begin : 0;
    const std::int64_t column = by_rows ? 0 : begin;
    const auto from = [](const at::Tensor& x, std::int64_t i, std::int64_t j) {
      return Matrix{x.data_ptr<float>() + (i * x.stride(0)) + (j * x.stride(1)), x.stride(0), x.stride(1)};
    };
    cpu_kernels().matmul({.rows = by_rows ? count : result.size(0),
                          .columns = by_rows ? result.size(1) : count,
                          .depth = a.size(1),
                          .a = from(a, row, 0),
                          .b = from(gathered, 0, column),
                          .start = from(first, row, column),
                          .c = result.data_ptr<float>() + (row * result.stride(0)) + column,
                          .c_stride = result.stride(0)});
  });
}

/// result = start + a b, where `start` is undefined, a bias, or `result` itself. That is contiguous, and `a` is too or
/// is the transpose of such a matrix.
inline void matmul(at::Tensor& result, const at::Tensor& start, const at::Tensor& a, const at::Tensor& b) {
  if (has_cpu_kernels(result) && prefers_own_matmul() && a.numel() > 0) {
    own_matmul(result, start, a, b);
  } else if (start.defined()) {
    at::addmm_out(result, start, a, b);
  } else {
    at::mm_out(result, a, b);
  }
}

}  // namespace etude::detail::loss
