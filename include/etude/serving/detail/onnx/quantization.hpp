// Weights in 8 bits, as onnxruntime's quantize_dynamic computes them.
#pragma once

#include <ATen/ATen.h>

#include <array>
#include <bitset>
#include <limits>
#include <vector>

#include "etude/formats/detail/stored_tensor.hpp"

namespace etude::detail::onnx {

/// The range that the weights are mapped to. No file records its scheme.
struct Scheme {
  at::ScalarType dtype;
  double low;
  double high;
  bool is_symmetric;
};

/// Each type's default, and then what `reduce_range` and `WeightSymmetric` make of it.
inline constexpr std::array<Scheme, 8> kSchemes{{{at::kChar, -127, 127, true},
                                                 {at::kChar, -64, 64, true},
                                                 {at::kChar, -128, 127, false},
                                                 {at::kChar, -64, 64, false},
                                                 {at::kByte, 0, 255, false},
                                                 {at::kByte, 0, 127, false},
                                                 {at::kByte, 0, 255, true},
                                                 {at::kByte, 0, 127, true}}};

using SchemeSet = std::bitset<kSchemes.size()>;

/// Both tensors broadcast against the weight.
struct Quantizer {
  at::Tensor scales;
  at::Tensor zero_points;

  at::Tensor quantize(const at::Tensor& weight) const {
    const double low = zero_points.scalar_type() == at::kByte ? 0 : -128;
    return (weight.to(at::kFloat) / scales.to(at::kFloat))
        .round_()
        .add_(zero_points)
        .clamp_(low, low + 255)
        .to(zero_points.scalar_type());
  }

  at::Tensor dequantize(const at::Tensor& stored) const {
    return stored.to(at::kFloat).sub_(zero_points).mul_(scales.to(at::kFloat));
  }
};

/// The least and the largest value under each scale, with zero between them.
class Ranges {
 public:
  /// `channels` has the weight's dimensions, with 1 for those that share a scale.
  Ranges(const at::Tensor& weight, const Shape& channels) : dtype_(weight.scalar_type()) {
    std::vector<std::int64_t> shared;
    for (std::size_t i = 0; i < channels.size(); ++i) {
      if (channels[i] == 1) {
        shared.push_back(static_cast<std::int64_t>(i));
      }
    }
    low_ = (shared.empty() ? weight : weight.amin(shared, true)).to(at::kDouble).clamp_max(0);
    high_ = (shared.empty() ? weight : weight.amax(shared, true)).to(at::kDouble).clamp_min(0);
  }

  Quantizer quantizer(const Scheme& scheme) const {
    const at::Tensor low = scheme.is_symmetric ? at::minimum(low_, -high_) : low_;
    const at::Tensor scales = (scheme.is_symmetric ? -2 * low : high_ - low) / (scheme.high - scheme.low);
    const at::Tensor zero_points =
        scheme.is_symmetric ? at::full_like(low, (scheme.low + scheme.high) / 2) : scheme.low - (low / scales);
    const at::Tensor is_empty =
        dtype_ == at::kHalf ? scales.to(dtype_) == 0 : scales < std::numeric_limits<float>::min();
    return {scales.masked_fill(is_empty, 1).to(dtype_), zero_points.round().masked_fill(is_empty, 0).to(scheme.dtype)};
  }

  /// The schemes that give the stored scales. A weight that is only near the stored one has other extremes, and fits
  /// none.
  SchemeSet schemes_of(const Quantizer& stored, bool is_computed) const {
    const double tolerance = (dtype_ == at::kHalf ? 2e-3 : 1e-6) + (is_computed ? 1e-4 : 0);
    const at::Tensor scales = stored.scales.to(at::kDouble);
    SchemeSet schemes;
    for (std::size_t i = 0; i < kSchemes.size(); ++i) {
      if (kSchemes[i].dtype == stored.zero_points.scalar_type()) {
        const Quantizer fresh = quantizer(kSchemes[i]);
        // Versions of the quantizer round a zero point's tie in different ways, and old ones keep a dead channel's
        // scale.
        const at::Tensor fits = fresh.scales.to(at::kDouble).isclose(scales, tolerance, 0) &
                                ((fresh.zero_points.to(at::kInt) - stored.zero_points.to(at::kInt)).abs() <= 1);
        schemes[i] = (fits | (scales < std::numeric_limits<float>::min())).all().item<bool>();
      }
    }
    return schemes;
  }

 private:
  at::ScalarType dtype_;
  at::Tensor low_;
  at::Tensor high_;
};

}  // namespace etude::detail::onnx
