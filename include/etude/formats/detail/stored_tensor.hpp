// Where a tensor lies in a file.
#pragma once

#include <c10/util/safe_numerics.h>
#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "etude/core/state.hpp"
#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

struct StoredTensor {
  at::ScalarType dtype = at::kFloat;
  Shape shape{};
  Shape strides{};
  /// From its first element to the end of its last, in the file.
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

using TensorIndex = std::map<std::string, StoredTensor>;

inline constexpr std::size_t kMaxDimensions = 64;
/// No count of elements may pass this, so that arithmetic on sizes cannot overflow.
inline constexpr std::uint64_t kMaxElements = std::uint64_t{1} << 48U;

/// Whether a shape that was read from a file is safe to compute with.
inline bool is_sane(const Shape& shape) {
  std::uint64_t product = 1;
  return shape.size() <= kMaxDimensions && std::ranges::all_of(shape, [&](std::int64_t size) {
           return size >= 0 && !c10::mul_overflows(product, std::max<std::uint64_t>(size, 1), &product) &&
                  product <= kMaxElements;
         });
}

/// How many elements lie from a view's first to its last; nothing if the view is impossible.
inline std::optional<std::uint64_t> extent_of(const Shape& shape, const Shape& strides) {
  if (!is_sane(shape) || strides.size() != shape.size()) {
    return std::nullopt;
  }
  std::uint64_t extent = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    std::uint64_t reach = 0;
    if (c10::mul_overflows(std::max<std::uint64_t>(shape[i], 1), static_cast<std::uint64_t>(strides[i]), &reach) ||
        reach > kMaxElements) {
      return std::nullopt;
    }
    extent += reach - strides[i];
  }
  return c10::multiply_integers(shape) == 0 ? 0 : extent;
}

/// Allocates no more than the tensor takes in the file.
inline at::Tensor read_stored(const InputFile& file, const StoredTensor& stored) {
  const at::Tensor flat =
      at::empty({static_cast<std::int64_t>(stored.bytes / at::elementSize(stored.dtype))}, stored.dtype);
  file.read_into(flat.mutable_data_ptr(), stored.offset, stored.bytes);
  if (stored.dtype == at::kBool) {
    flat.view(at::kByte).clamp_max_(1);  // any other byte is undefined behaviour
  }
  return flat.as_strided(stored.shape, stored.strides);
}

/// The tensor on the CPU with its elements in row-major order, copied only if need be.
inline at::Tensor in_file_order(const at::Tensor& tensor) {
  return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
}

/// The memory of a tensor that is in file order.
inline std::string_view bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace etude::detail
