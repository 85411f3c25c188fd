// Leaves a batch's gradients out of the accumulated ones, on a condition that only the device knows.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/types.h>

#include <map>
#include <utility>
#include <vector>

#include "etude/core/state.hpp"

namespace etude::detail {

/// Sets dense tensors to zero, in a few kernels, unless the boolean scalar `keep` is true. It multiplies their bits as
/// integers, since a NaN times zero would stay a NaN.
inline void zero_unless(const std::vector<at::Tensor>& tensors, const at::Tensor& keep) {
  const std::map<std::int64_t, at::ScalarType> integer_of_size{{2, at::kShort}, {4, at::kInt}, {8, at::kLong}};
  std::map<at::ScalarType, std::vector<at::Tensor>> bits;
  for (const at::Tensor& tensor : tensors) {
    const at::ScalarType integer = integer_of_size.at(tensor.element_size());
    bits[integer].push_back(tensor.view(integer));
  }
  for (const auto& [integer, list] : bits) {
    at::_foreach_mul_(list, keep.to(integer));
  }
}

/// Calls `backward`, whose contribution to the weights' gradients counts only if `keep` is true or undefined.
inline void accumulate_if(const at::Tensor& keep, const NamedTensors& weights, c10::function_ref<void()> backward) {
  if (!keep.defined()) {
    backward();
    return;
  }
  std::vector<at::Tensor> earlier;
  for (const auto& [name, weight] : weights) {
    earlier.push_back(std::exchange(weight.mutable_grad(), {}));
  }
  backward();

  const torch::NoGradGuard no_grad;
  std::vector<at::Tensor> fresh;
  std::vector<at::Tensor> sums;
  std::vector<at::Tensor> addends;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    at::Tensor& grad = weights[i].second.mutable_grad();
    if (!grad.defined()) {
      grad = earlier[i];
      continue;
    }
    if (grad.is_sparse()) {
      grad = grad.to_dense();
    }
    fresh.push_back(grad);
    if (earlier[i].defined()) {
      sums.push_back(grad);
      addends.push_back(earlier[i].is_sparse() ? earlier[i].to_dense() : earlier[i]);
    }
  }
  zero_unless(fresh, keep);
  if (!sums.empty()) {
    at::_foreach_add_(sums, addends);
  }
}

}  // namespace etude::detail
