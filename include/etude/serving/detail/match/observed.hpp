// Compares a served tensor's values with a weight's, within what the file's type has rounded away.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "etude/serving/detail/match/served_tensor.hpp"

namespace etude::detail {

/// A few of a tensor's values, from places that depend only on the number of values. Samples rule out nearly every
/// wrong pair, so a tensor is compared whole only with its own weight.
using ValueSample = std::array<float, 32>;

inline ValueSample sample_of(const at::Tensor& values) {
  ValueSample sample{};
  std::array<std::int64_t, sample.size()> places{};
  const auto count = static_cast<double>(values.numel());
  for (std::size_t i = 0; i < places.size(); ++i) {
    // Steps of the golden ratio fall evenly, and never all in one row or column.
    places[i] = static_cast<std::int64_t>(std::fmod(static_cast<double>(i) * 0.6180339887498949, 1.0) * count);
  }
  const at::Tensor taken = values.take(at::from_blob(places.data(), {places.size()}, at::kLong)).to(at::kFloat);
  std::copy_n(taken.const_data_ptr<float>(), sample.size(), sample.begin());
  return sample;
}

/// Pearson's coefficient; 0 if either side is uniform or not finite.
inline double correlation_of(const float* a, const float* b, std::int64_t count) {
  std::array<double, 5> sums{};
  for (std::int64_t i = 0; i < count; ++i) {
    const double x = static_cast<double>(a[i]) - a[0];
    const double y = static_cast<double>(b[i]) - b[0];
    sums = {sums[0] + x, sums[1] + y, sums[2] + (x * x), sums[3] + (y * y), sums[4] + (x * y)};
  }
  const auto centered = [&](double sum, double x, double y) { return sum - (x * y / static_cast<double>(count)); };
  const double spread = centered(sums[2], sums[0], sums[0]) * centered(sums[3], sums[1], sums[1]);
  return spread > 0 && std::isfinite(spread) ? centered(sums[4], sums[0], sums[1]) / std::sqrt(spread) : 0;
}

/// The values of one served tensor, which has at least one.
class ObservedTensor {
 public:
  explicit ObservedTensor(const ServedTensor& tensor)
      : values_(tensor.read().to(at::kFloat).contiguous()), sample_(sample_of(values_)) {
    const auto [low, high] = values_.aminmax();
    uniform_ = values_.numel() == 1 || low.equal(high);
    largest_ = std::max(-low.item<float>(), high.item<float>());
    if (tensor.dtype == at::kHalf) {
      relative_ = 1.01F / 2048;
      absolute_ = 1.3e-7F;  // onnxconverter-common rounds smaller numbers up to 1e-7
    } else if (tensor.dtype == at::kBFloat16) {
      relative_ = 1.01F / 256;
    }
    // Equal values are quantized exactly, and zeros get a scale of 1 that says nothing.
    if (tensor.read_scales && !uniform_) {
      half_steps_ = tensor.read_scales().to(at::kFloat).abs() * 0.501;
      half_step_sample_ = sample_of(half_steps_.expand_as(values_));
      largest_half_step_ = half_steps_.max().item<float>();
      relative_ *= 3;  // the weight, the scale and their quotient are each rounded
    }
  }

  const at::Tensor& values() const { return values_; }
  const ValueSample& sample() const { return sample_; }
  bool uniform() const { return uniform_; }

  /// The largest error that any stored value may have, if the weight is `expected`.
  float tolerance(float expected) const { return rounding(expected, false) + largest_half_step_; }

  bool may_fit(const ValueSample& expected, bool is_computed) const {
    for (std::size_t i = 0; i < sample_.size(); ++i) {
      if (std::abs(sample_[i] - expected[i]) > rounding(expected[i], is_computed) + half_step_sample_[i]) {
        return false;
      }
    }
    return true;
  }

  /// The largest error, as a share of that value's tolerance: the tensor fits if the result is at most 1.
  double misfit(const at::Tensor& weight, bool is_computed) const {
    const at::Tensor expected = weight.to(at::kFloat).reshape(values_.sizes());
    if (expected.equal(values_)) {
      return 0;
    }
    at::Tensor allowed = expected.abs().mul_(relative(is_computed)).add_(absolute(is_computed));
    if (half_steps_.defined()) {
      allowed += half_steps_;
    }
    const auto worst =
        (values_ - expected).abs_().div_(allowed).masked_fill_(values_ == expected, 0).max().item<double>();
    return std::isnan(worst) ? std::numeric_limits<double>::infinity() : worst;
  }

 private:
  float rounding(float expected, bool is_computed) const {
    return (relative(is_computed) * std::abs(expected)) + absolute(is_computed);
  }

  float relative(bool is_computed) const { return is_computed ? (4 * relative_) + 5e-5F : relative_; }

  /// A difference of two terms keeps the rounding errors of both terms.
  float absolute(bool is_computed) const {
    return is_computed ? absolute_ + (0.1F * relative(true) * largest_) : absolute_;
  }

  at::Tensor values_;
  ValueSample sample_;
  at::Tensor half_steps_;
  ValueSample half_step_sample_{};
  bool uniform_ = false;
  float largest_ = 0;
  float largest_half_step_ = 0;
  float relative_ = 5e-7F;
  float absolute_ = std::numeric_limits<float>::min();
};

}  // namespace etude::detail
