// Shows callbacks the whole, unscaled gradients, and takes their changes back.
#pragma once

#include <c10/util/FunctionRef.h>

#include <utility>
#include <vector>

#include "etude/loop/update/optimizer_stepper.hpp"

namespace etude::detail {

/// Collective. Unscales the gradients in place, and calls `hook` on them by name. Under a sharding policy it first
/// gathers them, so each rank holds a whole copy for the length of the call. With `keep_overflow`, a gradient that was
/// not finite stays so, or a hook that clamps would keep the loss scale from falling.
inline void call_on_whole_gradients(ScaledGradients& gradients, const Strategy& strategy,
                                    const Communicator& communicator, bool keep_overflow,
                                    c10::function_ref<void(const Gradients&)> hook) {
  const torch::NoGradGuard no_grad;
  const int shards = strategy.traits().shards;
  Gradients whole;
  std::vector<std::pair<at::Tensor, at::Tensor>> own_slices;  // each with its place in the gathered gradient
  std::vector<at::Tensor> watched;
  for (std::size_t i = 0; i < gradients.values.size(); ++i) {
    const at::Tensor& grad = gradients.values[i];
    if (!grad.defined()) {
      continue;
    }
    grad.div_(gradients.divisor.to(grad.device()));
    if (keep_overflow) {
      watched.push_back(grad);
    }
    const std::optional<FlatSlice> slice = strategy.slice(i);
    at::Tensor& named = whole[strategy.parameters()[i].first];
    if (!slice) {
      named = grad;
      continue;
    }
    named = at::zeros(slice->shape, grad.options().device(communicator.world().device()));
    const at::Tensor place = named.view(-1).narrow(0, slice->begin, grad.numel());
    if (communicator.rank() < shards || shards == 1) {  // the other ranks have the same slices again
      place.copy_(grad);
    }
    if (shards > 1) {
      communicator.all_reduce(named);
    }
    own_slices.emplace_back(grad, place);
  }
  // Without weight the update is to be skipped, whatever the hook makes of the 0/0 that it is shown.
  gradients.divisor = gradients.divisor.div(gradients.divisor);
  const at::Tensor zero_or_nan = watched.empty() ? at::Tensor() : norms_of(watched, INFINITY) * 0;

  hook(whole);

  for (const auto& [grad, place] : own_slices) {
    grad.copy_(place);
  }
  for (std::int64_t i = 0; i < std::ssize(watched); ++i) {
    watched[i].add_(zero_or_nan[i]);
  }
  communicator.barrier(Topic::weights);  // a rank whose hook has thrown tells the other ranks here
}

}  // namespace etude::detail
