// Mixed precision.
#pragma once

#include "etude/amp/loss_scaler.hpp"
#include "etude/core/autocast.hpp"
#include "etude/core/policy.hpp"

namespace etude {

/// The options of AmpPolicy.
struct AmpOptions {
  /// `kBFloat16`; `kFloat16`, which scales the loss; or `kFloat32`, which turns the policy off at run time.
  at::ScalarType dtype = at::kBFloat16;
  LossScalerOptions scaler{};
};

/// Runs forward under autocast, in training and in validation. Weights, gradients and optimizer state stay fp32.
class AmpPolicy {
 public:
  using category = PrecisionCategory;

  AmpPolicy() : AmpPolicy(AmpOptions{}) {}
  explicit AmpPolicy(const AmpOptions& options) : options_(options), scaler_(options.scaler) {
    detail::require_option(options.dtype == at::kBFloat16 || options.dtype == at::kHalf || options.dtype == at::kFloat,
                           "AmpPolicy's dtype", options.dtype, "kBFloat16, kFloat16 or kFloat32");
  }

  /// Sets the loss scale to its first value.
  void start(at::Device device) {
    if (options_.dtype == at::kHalf) {
      scaler_.start(device);
    }
  }

  /// The guard that the trainer holds around forward.
  Autocast autocast(at::Device device) const { return {device, options_.dtype}; }

  /// The present scale, on the device; undefined unless the dtype is fp16.
  at::Tensor loss_scale() const { return scaler_.scale(); }
  double min_loss_scale() const { return options_.scaler.min_scale; }
  void update_scale(const at::Tensor& overflow) { scaler_.update(overflow); }

  State save_state() const { return loss_scale().defined() ? scaler_.save_state() : State{}; }
  void load_state(const State& state) {
    if (loss_scale().defined() && !state.tensors.empty()) {
      scaler_.load_state(state);
    }
  }

 private:
  AmpOptions options_;
  detail::LossScaler scaler_;
};

}  // namespace etude
