// A dynamic loss scale that lives on the device.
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
  double init_scale = 65536;
  /// Grow after this many finite updates in a row.
  std::int64_t growth_interval = 2000;
  /// The floor. Gradients that overflow all the way down to it end the run, since scaling is not their trouble.
  double min_scale = 1;
  double growth_factor = 2;
  double backoff_factor = 0.5;
};

namespace detail {

class LossScaler {
 public:
  explicit LossScaler(const LossScalerOptions& o) : options_(o) {
    require_option(o.min_scale > 0, "min_scale", o.min_scale, "positive");
    require_option(o.init_scale >= o.min_scale && o.init_scale <= std::numeric_limits<float>::max(), "init_scale",
                   o.init_scale, "finite and at least min_scale");
    require_option(o.growth_interval >= 1 && o.growth_interval <= std::numeric_limits<int>::max(), "growth_interval",
                   o.growth_interval, "from 1 to 2147483647");
    require_option(o.growth_factor >= 1, "growth_factor", o.growth_factor, "at least 1");
    require_option(o.backoff_factor > 0 && o.backoff_factor < 1, "backoff_factor", o.backoff_factor, "between 0 and 1");
  }

  void start(at::Device device) {
    scale_ = at::full({}, options_.init_scale, at::device(device).dtype(at::kFloat));
    finite_in_a_row_ = at::zeros({}, at::device(device).dtype(at::kInt));
  }

  /// Undefined before `start`.
  const at::Tensor& scale() const { return scale_; }

  void update(const at::Tensor& overflow) {
    at::_amp_update_scale_(scale_, finite_in_a_row_, overflow, options_.growth_factor, options_.backoff_factor,
                           options_.growth_interval);
    scale_.clamp_min_(options_.min_scale);
  }

  State save_state() const { return {.tensors = {{"scale", scale_}, {"finite_in_a_row", finite_in_a_row_}}}; }

  void load_state(const State& state) {
    scale_.copy_(state.tensors.at("scale")).clamp_min_(options_.min_scale);
    finite_in_a_row_.copy_(state.tensors.at("finite_in_a_row")).clamp_max_(options_.growth_interval - 1);
  }

 private:
  LossScalerOptions options_;
  at::Tensor scale_;
  at::Tensor finite_in_a_row_;
};

}  // namespace detail
}  // namespace etude
