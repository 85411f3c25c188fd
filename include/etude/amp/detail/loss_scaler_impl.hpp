// The definitions for etude/amp/loss_scaler.hpp.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "etude/amp/loss_scaler.hpp"

namespace etude::detail {

ETUDE_INLINE LossScaler::LossScaler(const LossScalerOptions& o) : options_(o) {
  require_option(o.min_scale > 0, "min_scale", o.min_scale, "positive");
  require_option(o.init_scale >= o.min_scale && o.init_scale <= std::numeric_limits<float>::max(), "init_scale",
                 o.init_scale, "finite and at least min_scale");
  require_option(o.growth_interval >= 1 && o.growth_interval <= std::numeric_limits<int>::max(), "growth_interval",
                 o.growth_interval, "from 1 to 2147483647");
  require_option(o.growth_factor >= 1, "growth_factor", o.growth_factor, "at least 1");
  require_option(o.backoff_factor > 0 && o.backoff_factor < 1, "backoff_factor", o.backoff_factor, "between 0 and 1");
}

ETUDE_INLINE void LossScaler::start(at::Device device) {
  scale_ = at::full({}, options_.init_scale, at::device(device).dtype(at::kFloat));
  finite_in_a_row_ = at::zeros({}, at::device(device).dtype(at::kInt));
}

ETUDE_INLINE void LossScaler::update(const at::Tensor& overflow) {
  at::_amp_update_scale_(scale_, finite_in_a_row_, overflow, options_.growth_factor, options_.backoff_factor,
                         options_.growth_interval);
  scale_.clamp_min_(options_.min_scale);
}

ETUDE_INLINE void LossScaler::load_state(const State& state) {
  scale_.copy_(state.tensors.at("scale")).clamp_min_(options_.min_scale);
  finite_in_a_row_.copy_(state.tensors.at("finite_in_a_row")).clamp_max_(options_.growth_interval - 1);
}

}  // namespace etude::detail
