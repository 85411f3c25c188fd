// Writes values into a module's tensor.
#pragma once

#include <torch/types.h>

#include <cstring>

namespace etude::detail {

/// A frozen weight or a constant buffer may share its memory with a module that another thread serves, so a tensor on
/// the CPU that has the values already is only read.
inline void write_values(const at::Tensor& tensor, const at::Tensor& values) {
  const auto is_plain = [](const at::Tensor& one) {
    return one.is_cpu() && one.layout() == at::kStrided && one.is_non_overlapping_and_dense() && one.numel() > 0;
  };
  const bool has_them = !tensor.requires_grad() && is_plain(tensor) && is_plain(values) &&
                        tensor.dtype() == values.dtype() && tensor.sizes() == values.sizes() &&
                        tensor.strides() == values.strides() &&
                        std::memcmp(tensor.const_data_ptr(), values.const_data_ptr(), tensor.nbytes()) == 0;
  if (!has_them) {
    tensor.detach().copy_(values);
  }
}

}  // namespace etude::detail
