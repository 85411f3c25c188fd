// Mixed precision. Under fp16 the loss is scaled as by PyTorch's GradScaler, with the scale on the device.
#pragma once

#include <torch/types.h>

#include <cstdint>
#include <limits>

#include "etude/core/autocast.hpp"
#include "etude/core/error.hpp"
#include "etude/core/policy.hpp"
#include "etude/core/state.hpp"

namespace etude {

/// How the fp16 loss scale moves. The defaults are those of PyTorch's GradScaler, with a floor added.
struct LossScalerOptions {
  /// The first scale.
  double init_scale = 65536;
  /// Grow after this many finite updates in a row.
  std::int64_t growth_interval = 2000;
  /// The floor. Gradients that overflow even at the floor end the run, since scaling is not their trouble.
  double min_scale = 1;
  /// The factor by which the scale grows after `growth_interval` finite updates.
  double growth_factor = 2;
  /// The factor by which the scale shrinks after an overflow.
  double backoff_factor = 0.5;
};

/// The options of AmpPolicy.
struct AmpOptions {
  /// `kBFloat16`; `kFloat16`, which scales the loss; or `kFloat32`, which turns the policy off at run time.
  at::ScalarType dtype = at::kBFloat16;
  /// How the loss scale moves under fp16.
  LossScalerOptions scaler{};
};

/// Runs forward under autocast, in training and in validation. Weights, gradients and optimizer state stay fp32.
class AmpPolicy {
 public:
  /// A trainer has one precision policy.
  using category = PrecisionCategory;

  AmpPolicy() : AmpPolicy(AmpOptions{}) {}
  /// Throws InputError for another dtype, or a scaler's option that is out of range.
  explicit AmpPolicy(const AmpOptions& options) : options_(options) {
    const LossScalerOptions& o = options.scaler;
    detail::require_option(o.min_scale > 0, "min_scale", o.min_scale, "positive");
    detail::require_option(o.init_scale >= o.min_scale && o.init_scale <= std::numeric_limits<float>::max(),
                           "init_scale", o.init_scale, "finite and at least min_scale");
    detail::require_option(o.growth_interval >= 1 && o.growth_interval <= std::numeric_limits<int>::max(),
                           "growth_interval", o.growth_interval, "from 1 to 2147483647");
    detail::require_option(o.growth_factor >= 1, "growth_factor", o.growth_factor, "at least 1");
    detail::require_option(o.backoff_factor > 0 && o.backoff_factor < 1, "backoff_factor", o.backoff_factor,
                           "between 0 and 1");
    detail::require_option(options.dtype == at::kBFloat16 || options.dtype == at::kHalf || options.dtype == at::kFloat,
                           "AmpPolicy's dtype", options.dtype, "kBFloat16, kFloat16 or kFloat32");
  }

  /// For the start of a run's report.
  std::string description() const {
    if (options_.dtype == at::kFloat) {
      return "fp32";
    }
    return options_.dtype == at::kHalf ? "fp16 autocast with loss scaling" : "bf16 autocast";
  }

  /// Sets the loss scale to its first value.
  void start(at::Device device) {
    if (options_.dtype == at::kHalf) {
      scale_ = at::full({}, options_.scaler.init_scale, at::device(device).dtype(at::kFloat));
      finite_in_a_row_ = at::zeros({}, at::device(device).dtype(at::kInt));
    }
  }

  /// The guard that the trainer holds around forward.
  Autocast autocast(at::Device device) const { return {device, options_.dtype}; }

  /// The present scale, on the device; undefined unless the dtype is fp16.
  at::Tensor loss_scale() const { return scale_; }
  /// The scale's floor.
  double min_loss_scale() const { return options_.scaler.min_scale; }
  /// Moves the scale, on the device. `overflow` is 1 after an update that was not finite, and otherwise 0.
  void update_scale(const at::Tensor& overflow) {
    const LossScalerOptions& o = options_.scaler;
    at::_amp_update_scale_(scale_, finite_in_a_row_, overflow, o.growth_factor, o.backoff_factor, o.growth_interval);
    scale_.clamp_min_(o.min_scale);
  }

  /// The loss scaler's state, for a checkpoint; empty unless the dtype is fp16.
  State save_state() const {
    return scale_.defined() ? State{.tensors = {{"scale", scale_}, {"finite_in_a_row", finite_in_a_row_}}} : State{};
  }
  /// Restores the state that `save_state` gave.
  void load_state(const State& state) {
    if (scale_.defined() && !state.tensors.empty()) {
      scale_.copy_(state.tensors.at("scale")).clamp_min_(options_.scaler.min_scale);
      finite_in_a_row_.copy_(state.tensors.at("finite_in_a_row")).clamp_max_(options_.scaler.growth_interval - 1);
    }
  }

 private:
  AmpOptions options_;
  at::Tensor scale_;
  at::Tensor finite_in_a_row_;
};

}  // namespace etude
