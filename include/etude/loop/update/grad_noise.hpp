// Adds noise to an update's gradients.
#pragma once

#include <ATen/Context.h>

#include <cmath>

#include "etude/core/fit_options.hpp"
#include "etude/core/random.hpp"
#include "etude/policy/strategy.hpp"

namespace etude::detail {

/// The gradients are the true ones times `divisor`. Each parameter's noise is drawn whole, so that it is the same on
/// every rank and however it is sharded.
inline void add_noise(std::span<const at::Tensor> grads, const Strategy& strategy, const at::Tensor& divisor,
                      const FitOptions& options, std::int64_t update) {
  const GradNoise& noise = options.grad_noise;
  const std::int64_t stage = (update / noise.interval) + 1;
  const at::Tensor deviation = divisor * (noise.scale / std::pow(stage, noise.decay));
  for (std::size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].defined() || grads[i].numel() == 0) {
      continue;
    }
    at::Generator generator = at::globalContext().defaultGenerator(grads[i].device()).clone();
    generator.set_current_seed(derive_seed(options.seed, Draw::noise, update, static_cast<std::int64_t>(i)));
    const FlatSlice slice = strategy.slice(i).value_or(FlatSlice{grads[i].sizes().vec()});
    const at::Tensor whole = at::randn({c10::multiply_integers(slice.shape)}, generator, grads[i].options());
    grads[i].addcmul_(whole.narrow(0, slice.begin, grads[i].numel()).view(grads[i].sizes()),
                      deviation.to(whole.options()));
  }
}

}  // namespace etude::detail
