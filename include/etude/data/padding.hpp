// Stacks sequences of different lengths.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "etude/core/batch.hpp"
#include "etude/core/error.hpp"

namespace etude {

/// Sequences in one tensor, batch first.
struct Padded {
  /// [sequences, longest, ...]
  at::Tensor values{};
  /// Each sequence's length, as int64, on the same device as `values`.
  at::Tensor lengths{};
  /// The same lengths on the host, for slicing and for `ctc_loss`. On a GPU, `ctc_loss` still waits for the work that
  /// is queued, since it copies them there with blocking calls.
  std::vector<std::int64_t> sizes{};

  Padded to(at::Device device) const { return {to_device(values, device), to_device(lengths, device), sizes}; }
  Padded pin_memory() const { return {detail::pinned(values), detail::pinned(lengths), sizes}; }
};

namespace detail {

inline bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.is_contiguous() && !tensor.requires_grad() && !tensor.is_conj() && !tensor.is_neg();
}

/// It writes each byte once, on this thread alone: LibTorch's copies would start a team of threads for each worker.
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

/// Pads along the first dimension with `value`, up to the longest sequence's length rounded up to `multiple`.
inline Padded pad(const std::vector<at::Tensor>& sequences, double value = 0, std::int64_t multiple = 1) {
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
