// The definitions for etude/segment/recompute.hpp.
#pragma once

#include <optional>

#include "etude/core/detail/cuda/rnn_dropout.hpp"
#include "etude/core/detail/segment_host.hpp"
#include "etude/core/version.hpp"
#include "etude/segment/detail/node.hpp"
#include "etude/segment/detail/replay.hpp"
#include "etude/segment/recompute.hpp"

namespace etude::detail {

/// Runs a segment again as it first ran, and then its backward.
struct Recomputation {
  Segment segment;
  ReplayState replay_state;
  Tensors weights{};

  Tensors operator()(const Tensors& kept, const Tensors& grads) const {
    const Tensors inputs = detached(kept);
    const ReplayState present = replay_state.now();
    const auto put_back = c10::make_scope_exit([&] { present.restore(); });
    const Tensors results = replay(inputs);
    if (results.size() != grads.size()) {
      throw Error(
          "etude::recompute: the segment gave other results the second time: it may depend only on its arguments, "
          "its module and LibTorch's default generator");
    }
    return gradients_of(results, grads, joined(inputs, weights));
  }

  Tensors replay(const Tensors& inputs) const {
    // Autocast is a part of the thread's dispatch keys, which this guard puts back before the segment's backward.
    const c10::impl::ForceDispatchKeyGuard keys(c10::impl::tls_local_dispatch_key_set());
    const at::AutoGradMode with_grad(true);
    const UncachedCasts uncached;
    const LayerwiseRnnDropout rnn_dropout(replay_state.device());
    replay_state.restore();
    return segment(inputs);
  }
};

template <class>
Tensors run_recomputed(const Segment& first, Segment again, const Tensors& inputs,
                       const std::optional<ModuleView>& module) {
  refuse_inside(Wrapper::graphed);
  const auto on_device = std::ranges::find_if(inputs, [](const at::Tensor& input) { return !input.is_cpu(); });
  Recomputation recomputation{std::move(again), ReplayState(on_device != inputs.end() ? on_device->device() : at::kCPU,
                                                            module ? module->buffers() : NamedTensors{})};
  Tensors values;
  {
    const ScopedValue inside(running_wrapper, Wrapper::recompute);
    const UncachedCasts uncached;
    const LayerwiseRnnDropout rnn_dropout(recomputation.replay_state.device());
    const Tensors own = detached(inputs);
    const std::uint64_t start = at::sequence_number::peek();
    const Tensors results = first(own);
    const GraphLeaves reach(results, start, "etude::recompute");
    if (reach.batch_norm && !module) {
      throw Error(
          "etude::recompute: the segment has a BatchNorm, whose statistics would be updated twice: name its "
          "module, as in recompute(module, function, arguments...)");
    }
    recomputation.weights = reach.weights(own);
    for (const at::Tensor& result : results) {
      values.push_back(result.variable_data());  // unlike detach(), it keeps no view's base, and so no graph
    }
  }
  const Tensors all = joined(inputs, recomputation.weights);
  return SegmentNode::attach(std::move(values), all, inputs.size(), std::move(recomputation));
}

#ifdef ETUDE_COMPILED
template Tensors run_recomputed<void>(const Segment&, Segment, const Tensors&, const std::optional<ModuleView>&);
#endif

}  // namespace etude::detail
