// A tensor of a served file, in any format, and how it is made of a model's weights.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/text.hpp"
#include "etude/core/error.hpp"
#include "etude/serving/tuned_weights.hpp"

namespace etude::detail {

/// What one reader of a tensor says about the weight that it reads. An exporter may merge equal weights into one
/// tensor, and then only the readers tell those weights apart.
struct TensorUse {
  /// The tensor's name, if that name cannot belong to another reader's weight.
  std::string name{};
  /// The reader's module and the operand's role, such as "encoder.norm.bias".
  std::string scoped_name{};
  /// Whether exporters fill this operand with ones or zeros of their own, as they do an LSTM's first state.
  bool takes_constants = false;
};

enum class Origin : std::uint8_t {
  unknown,
  /// The exporter made the tensor of weights.
  weights
};

struct ServedTensor {
  std::string name{};
  std::vector<std::int64_t> shape{};
  /// The floating type of the values, or of the scales if the values are quantized.
  at::ScalarType dtype = at::kFloat;
  /// Gives the values, dequantized, in any floating type.
  std::function<at::Tensor()> read{};
  /// The integer type of quantized values.
  at::ScalarType quantized_dtype = at::ScalarType::Undefined;
  /// Gives the scales of quantized values, in a shape that broadcasts.
  std::function<at::Tensor()> read_scales{};
  /// With none, the tensor has one reader, which knows the tensor by `name`.
  std::vector<TensorUse> uses{};
  Origin origin = Origin::unknown;
  /// The names of the tensors that the exporter computed this tensor from, where the file records them.
  std::vector<std::string> folded_from{};
};

/// `&TunedWeight::before` or `&TunedWeight::after`.
using WeightSide = at::Tensor TunedWeight::*;

/// One way to make a tensor of weights.
struct TensorSource {
  std::vector<const TunedWeight*> weights{};
  /// The names that an exporter would give the tensor.
  std::vector<std::string> names{};
  /// In words; empty for a weight as it is.
  std::string form{};
  /// Whether `make` does arithmetic, which an exporter rounds in its own way.
  bool is_computed = false;
  /// Gives the values in the tensor's order, in any shape.
  std::function<at::Tensor(WeightSide)> make{};
  /// Whether training has changed any of the weights.
  bool changed = std::ranges::any_of(weights, &TunedWeight::changed);

  /// The new values, contiguous, in the tensor's shape and floating type.
  at::Tensor after(const ServedTensor& tensor) const {
    at::Tensor values = make(&TunedWeight::after).to(tensor.dtype).reshape(tensor.shape).contiguous();
    if (!values.isfinite().all().item<bool>() && make(&TunedWeight::before).isfinite().all().item<bool>()) {
      throw InputError(concat("the trained ", names.front(),
                              " has values that are not finite in the type of the tensor ", tensor.name,
                              ": choose other weights, or convert into a float32 file"));
    }
    return values;
  }
};

using SourcePtr = std::shared_ptr<const TensorSource>;

inline SourcePtr share_source(TensorSource source) { return std::make_shared<const TensorSource>(std::move(source)); }

/// Whether all values are equal. Such values do not tell which weight a tensor is, or whether it is a weight at all.
inline bool is_uniform(const at::Tensor& values) { return values.numel() == 0 || values.min().equal(values.max()); }

}  // namespace etude::detail
