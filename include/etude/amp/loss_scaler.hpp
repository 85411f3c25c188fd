// Dynamic loss scaling for fp16, as PyTorch's GradScaler does it, with the scale on the device.
#pragma once

#include <torch/types.h>

#include <cmath>
#include <cstdint>
#include <limits>

#include "etude/core/error.hpp"
#include "etude/core/state.hpp"

namespace etude {

/// How the fp16 loss scale moves. The defaults are those of PyTorch's GradScaler, with a floor added.
struct LossScalerOptions {
  /// The first scale.
  double init_scale = 65536;
  /// Grow after this many finite updates in a row.
  std::int64_t growth_interval = 2000;
  /// The floor. Gradients that overflow all the way down to it end the run, since scaling is not their trouble.
  double min_scale = 1;
  /// What the scale is multiplied by after `growth_interval` good updates.
  double growth_factor = 2;
  /// What it is multiplied by after an overflow.
  double backoff_factor = 0.5;
};

namespace detail {

class LossScaler {
 public:
  explicit LossScaler(const LossScalerOptions& o);
  void start(at::Device device);

  /// Undefined before `start`.
  const at::Tensor& scale() const { return scale_; }

  void update(const at::Tensor& overflow);

  State save_state() const { return {.tensors = {{"scale", scale_}, {"finite_in_a_row", finite_in_a_row_}}}; }

  void load_state(const State& state);

 private:
  LossScalerOptions options_;
  at::Tensor scale_;
  at::Tensor finite_in_a_row_;
};

}  // namespace detail
}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/amp/detail/loss_scaler_impl.hpp"
#endif
