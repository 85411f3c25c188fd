// Compares a replay with an eager run from the same state.
#pragma once

#include "etude/core/random.hpp"
#include "etude/segment/detail/capture.hpp"

namespace etude::detail {

/// The norm of the difference over the norm of `truth`. The tensors count together, since a gradient that is zero in
/// theory is all rounding. Where the truth has overflowed, there is nothing to compare.
inline double relative_gap(const Tensors& found, const Tensors& truth) {
  double difference = 0;
  double size = 0;
  for (std::size_t i = 0; i < truth.size(); ++i) {
    if (found[i].defined() != truth[i].defined() || (truth[i].defined() && found[i].sizes() != truth[i].sizes())) {
      return INFINITY;
    }
    if (truth[i].defined()) {
      const at::Tensor exact = truth[i].detach().to(at::kDouble);
      const at::Tensor overflowed = ~exact.isfinite();
      difference += (found[i].to(at::kDouble) - exact).masked_fill(overflowed, 0).square().sum().item<double>();
      size += exact.masked_fill(overflowed, 0).square().sum().item<double>();
    }
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

inline void check_replay(const Capture& capture, const Segment& segment, const Tensors& arguments,
                         const SegmentState& state, double tolerance) {
  const auto require_close = [&](const std::string& what, double gap) {
    if (!(gap <= tolerance)) {
      throw Error(concat("etude::graphed: a replay differs from an eager run in ", what, ", by ", gap, " of the size. ",
                         "The segment may depend only on its arguments and its module's tensors: pass any value that ",
                         "changes as an argument. If its kernels are that noisy, raise graphs.check_tolerance"));
    }
  };
  const SideEffectGuard guard(state);
  const Tensors replayed = capture.forward(arguments);
  const Tensors buffers = clones_of(without_names(state.buffers));
  Tensors seeds(replayed.size());
  for (std::size_t i = 0; i < seeds.size(); ++i) {
    if (capture.differentiable(i)) {
      seeds[i] = (at::randn(replayed[i].sizes(), Rng(i).generator()) / 64).to(replayed[i].options());
    }
  }
  const Tensors replayed_grads = capture.backward(seeds);
  guard.rewind();

  const Tensors leaves = detached(arguments);
  const Tensors results = segment(leaves);
  require_close("the number of results", results.size() == replayed.size() ? 0 : INFINITY);
  for (std::size_t i = 0; i < results.size(); ++i) {
    require_close(concat("result ", i + 1), relative_gap({replayed[i]}, {results[i]}));
  }
  require_close("the buffers", relative_gap(buffers, without_names(state.buffers)));
  const Tensors grads = guard.backward(results, seeds, joined(leaves, capture.weights()));
  require_close("the gradients", relative_gap(replayed_grads, grads));
}

}  // namespace etude::detail
