// `x[mask] = 0` and its like, without a wait. Python keeps that 0 on the host. In an exported graph it is a tensor on
// the run's device, for which ATen would count the mask's elements, or read the value, on the host.
#pragma once

#include <ATen/ExpandUtils.h>

#include <string_view>

#include "etude/core/detail/device.hpp"
#include "etude/exported/detail/graph.hpp"

namespace etude::detail::pt2 {

/// The mask over `target` that the indices of `index_put` stand for, if they are one mask after any whole dimensions.
/// The value may span only the dimensions after the mask.
inline at::Tensor mask_of_indices(const at::Tensor& target, at::ArrayRef<c10::IValue> indices,
                                  const at::Tensor& value) {
  at::Tensor mask;
  std::int64_t first = 0;
  for (const c10::IValue& index : indices) {
    if (index.isNone()) {
      first += mask.defined() ? 0 : 1;
    } else if (mask.defined() || index.toTensor().scalar_type() != at::kBool) {
      return {};
    } else {
      mask = index.toTensor();
    }
  }
  if (!mask.defined() || first + mask.dim() + value.dim() > target.dim() ||
      mask.sizes() != target.sizes().slice(first, mask.dim())) {
    return {};
  }
  at::DimVector sizes(mask.sizes());
  sizes.resize(target.dim() - first, 1);
  return mask.reshape(sizes);
}

/// The same for the dimension and the index of `index_fill`.
inline at::Tensor mask_of_index(const at::Tensor& target, std::int64_t dim, const at::Tensor& index) {
  if (target.dim() == 0) {
    return {};
  }
  at::DimVector sizes(target.dim() - at::maybe_wrap_dim(dim, target.dim()), 1);
  sizes.front() = target.size(dim);
  return at::zeros(sizes, target.options().dtype(at::kBool)).index_fill_(0, index, true);
}

/// Runs `index_put`, `index_fill` or `masked_fill`, or its form in place, if the value is on a device, and is
/// the same for all places: one number, or one row as in `x[mask] = embedding`.
inline bool write_without_wait(std::string_view name, Values& stack) {
  const at::Tensor target = stack[0].toTensor();
  const bool by_indices = name.starts_with("index_put");
  const c10::IValue& value = by_indices ? stack[2] : stack.back();
  if (!value.isTensor() || (!by_indices && value.toTensor().dim() > 0) ||
      value.toTensor().device() != target.device() || !is_asynchronous(target.device()) ||
      (by_indices && stack[3].toBool())) {
    return false;
  }
  at::Tensor mask;
  if (by_indices) {
    mask = mask_of_indices(target, stack[1].toListRef(), value.toTensor());
  } else {
    mask = stack[1].isInt() ? mask_of_index(target, stack[1].toInt(), stack[2].toTensor()) : stack[1].toTensor();
  }
  if (!mask.defined() || mask.device() != target.device()) {
    return false;
  }
  const at::Tensor filled = at::where(mask, value.toTensor().to(target.scalar_type()), target);
  stack = {name.ends_with('_') ? target.copy_(filled) : filled};
  return true;
}

}  // namespace etude::detail::pt2
