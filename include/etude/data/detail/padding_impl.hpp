// The definitions for etude/data/padding.hpp.
#pragma once

#include <algorithm>

#include "etude/data/padding.hpp"

namespace etude {

namespace detail {

inline bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.is_contiguous() && !tensor.requires_grad() && !tensor.is_conj() && !tensor.is_neg();
}

/// Writes each byte once, on this thread alone: LibTorch's copies would start a team of threads for each worker.
inline at::Tensor stack_with_zeros(const std::vector<at::Tensor>& sequences, at::IntArrayRef shape) {
  at::Tensor stacked = at::empty(shape, sequences.front().options());
  const std::size_t row_bytes = stacked.nbytes() / sequences.size();
  auto* row = static_cast<char*>(stacked.mutable_data_ptr());
  for (const at::Tensor& sequence : sequences) {
    row = std::copy_n(static_cast<const char*>(sequence.const_data_ptr()), sequence.nbytes(), row);
    row = std::fill_n(row, row_bytes - sequence.nbytes(), 0);
  }
  return stacked;
}

}  // namespace detail

ETUDE_INLINE Padded pad(const std::vector<at::Tensor>& sequences, double value, std::int64_t multiple) {
  detail::require_option(!sequences.empty(), "the list to pad", "empty", "one sequence or more");
  detail::require_option(multiple >= 1, "the multiple to pad to", multiple, "at least 1");
  Padded padded;
  const at::Tensor& first = sequences.front();
  for (const at::Tensor& sequence : sequences) {
    if (sequence.dim() == 0 || sequence.sizes().slice(1) != first.sizes().slice(1) ||
        sequence.dtype() != first.dtype()) {
      throw InputError(detail::concat("cannot pad sequence ", padded.sizes.size(), ", ", sequence.dtype(), " ",
                                      sequence.sizes(), ", beside ", first.dtype(), " ", first.sizes(),
                                      ": put time first, and make the dtype and the other dimensions agree"));
    }
    padded.sizes.push_back(sequence.size(0));
  }
  std::vector<std::int64_t> shape = first.sizes().vec();
  shape[0] = (std::ranges::max(padded.sizes) + multiple - 1) / multiple * multiple;
  shape.insert(shape.begin(), std::ssize(sequences));
  if (first.is_cpu() && value == 0 && std::ranges::all_of(sequences, detail::is_plain_memory)) {
    padded.values = detail::stack_with_zeros(sequences, shape);
  } else {
    padded.values = at::full(shape, value, first.options());
    for (std::int64_t i = 0; i < shape[0]; ++i) {
      padded.values[i].narrow(0, 0, padded.sizes[i]).copy_(sequences[i]);
    }
  }
  padded.lengths = to_device(at::tensor(padded.sizes, at::kLong), first.device());
  return padded;
}

}  // namespace etude
