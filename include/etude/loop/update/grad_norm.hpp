// The norm of each gradient, computed where it lies.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "etude/core/detail/device.hpp"

namespace etude::detail {

/// A plain loop: for a small tensor, dispatching an operator costs more than the arithmetic.
inline double small_l2_norm(std::span<const float> values) {
  std::array<double, 8> lanes{};
  std::size_t i = 0;
  for (; i + lanes.size() <= values.size(); i += lanes.size()) {
    for (std::size_t lane = 0; lane < lanes.size(); ++lane) {
      lanes[lane] += static_cast<double>(values[i + lane]) * values[i + lane];
    }
  }
  double sum = 0;
  for (; i < values.size(); ++i) {
    sum += static_cast<double>(values[i]) * values[i];
  }
  for (const double lane : lanes) {
    sum += lane;
  }
  return std::sqrt(sum);
}

/// LibTorch's CPU norm sums in fp32, which is 0.4% off over 50M elements, so large tensors go in chunks.
inline double cpu_norm(const at::Tensor& dense, double p) {
  constexpr std::int64_t small = 8192;
  constexpr std::int64_t chunk = 65536;
  const std::int64_t count = dense.numel();
  if (p == 2 && count <= small && dense.scalar_type() == at::kFloat) {
    return small_l2_norm({dense.data_ptr<float>(), static_cast<std::size_t>(count)});
  }
  const at::Tensor flat = dense.as_strided({count}, {1}).to(at::promote_types(dense.scalar_type(), at::kFloat));
  const std::int64_t whole = count / chunk * chunk;
  if (whole == 0) {
    return at::linalg_vector_norm(flat, p).item<double>();
  }
  at::Tensor parts = at::linalg_vector_norm(flat.narrow(0, 0, whole).view({-1, chunk}), p, 1);
  if (whole < count) {
    parts = at::cat({parts, at::linalg_vector_norm(flat.narrow(0, whole, count - whole), p, 0, /*keepdim=*/true)});
  }
  return at::linalg_vector_norm(parts.to(at::kDouble), p).item<double>();
}

/// The p-norm of each of a non-empty list of dense tensors, as one fp64 vector on their device. The vector's p-norm is
/// the norm of all the tensors together, and its first non-finite element points at the tensor at fault.
inline at::Tensor norms_of(std::vector<at::Tensor> tensors, double p) {
  if (is_asynchronous(tensors.front().device())) {
    const at::Tensor zero = at::zeros({1}, tensors.front().options());
    std::ranges::replace_if(tensors, [](const at::Tensor& tensor) { return tensor.numel() == 0; }, zero);
    return at::stack(at::_foreach_norm(tensors, p)).to(at::kDouble);
  }
  at::Tensor norms = at::empty({std::ssize(tensors)}, at::kDouble);
  auto* next = norms.mutable_data_ptr<double>();
  for (const at::Tensor& tensor : tensors) {
    *next++ = tensor.numel() == 0 ? 0 : cpu_norm(tensor, p);
  }
  return norms;
}

}  // namespace etude::detail
