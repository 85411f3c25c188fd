// The output layer's matrix products.
#pragma once

#include <torch/types.h>

#include <cstdint>

#include "etude/kernels/detail/product.hpp"
#include "etude/loss/detail/cpu_kernels.hpp"

namespace etude::detail::loss {

/// result = start + a b, where `start` is undefined, a bias, or `result` itself, which is contiguous.
inline void matmul(at::Tensor& result, const at::Tensor& start, const at::Tensor& a, const at::Tensor& b) {
  if (has_cpu_kernels(result) && kernels::uses_tiles(at::kFloat) && a.numel() > 0) {
    const bool accumulates = start.is_same(result);
    const at::Tensor bias = start.defined() && !accumulates ? start.clone() : at::Tensor();
    // Many short sums round less than one sum over all the classes.
    constexpr std::int64_t kTerms = 256;
    for (std::int64_t first = 0; first < a.size(1); first += kTerms) {
      // A sharded weight is gathered for an operator, such as this slice, and stays whole until an operator names
      // another weight.
      kernels::multiply(result, a.slice(1, first, first + kTerms), b.slice(0, first, first + kTerms),
                        {.accumulate = accumulates || first > 0, .bias = bias});
    }
  } else if (start.defined()) {
    at::addmm_out(result, start, a, b);
  } else {
    at::mm_out(result, a, b);
  }
}

}  // namespace etude::detail::loss
