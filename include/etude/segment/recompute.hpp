// Activation checkpointing.
#pragma once

#include <optional>
#include <tuple>

#include "etude/core/segment_host.hpp"
#include "etude/cuda/rnn_dropout.hpp"
#include "etude/segment/node.hpp"
#include "etude/segment/replay.hpp"

namespace etude {
namespace detail {

/// Runs a segment again as it first ran, and then its backward.
struct Recomputation {
  Segment segment;
  Circumstances circumstances;
  Tensors weights{};

  Tensors operator()(const Tensors& kept, const Tensors& grads) const {
    const Tensors inputs = detached(kept);
    const Circumstances present = circumstances.now();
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
    // Autocast is a part of the thread's dispatch keys, which this puts back before the segment's backward.
    const c10::impl::ForceDispatchKeyGuard keys(c10::impl::tls_local_dispatch_key_set());
    const at::AutoGradMode with_grad(true);
    const UncachedCasts uncached;
    const LayerwiseRnnDropout rnn_dropout(circumstances.device());
    circumstances.restore();
    return segment(inputs);
  }
};

/// Runs the segment with a graph, only to learn which weights it uses, and then lets the graph go. `first` does that
/// run. Both give only the results that have a gradient.
inline Tensors run_recomputed(const Segment& first, Segment again, const Tensors& inputs,
                              const std::optional<ModuleView>& module) {
  refuse_inside(Wrapper::graphed);
  const auto on_device = std::ranges::find_if(inputs, [](const at::Tensor& input) { return !input.is_cpu(); });
  Recomputation recomputation{std::move(again),
                              Circumstances(on_device != inputs.end() ? on_device->device() : at::kCPU,
                                            module ? module->buffers() : NamedTensors{})};
  Tensors values;
  {
    const Lend inside(running_wrapper, Wrapper::recompute);
    const UncachedCasts uncached;
    const LayerwiseRnnDropout rnn_dropout(recomputation.circumstances.device());
    const Tensors own = detached(inputs);
    const std::uint64_t start = at::sequence_number::peek();
    const Tensors results = first(own);
    const Reach reach(results, start, "etude::recompute");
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

template <class T>
std::vector<at::Tensor*> differentiable_in(T& result) {
  std::vector<at::Tensor*> places = tensors_in(result);
  std::erase_if(places, [](const at::Tensor* place) { return !place->requires_grad(); });
  return places;
}

template <class Function, class... Args>
auto recompute_in(const std::optional<ModuleView>& module, const Function& given, Args... args) {
  Function function = given;  // NOLINT(performance-unnecessary-copy-initialization): it may be a mutable one
  if (!at::GradMode::is_enabled()) {
    return std::invoke(function, args...);
  }
  std::tuple<Args...> blank{std::move(args)...};
  const Tensors inputs = take_tensors(blank);  // autograd keeps the real ones, and frees them
  auto call = [function, blank](const Tensors& tensors) mutable {
    std::tuple<Args...> filled = with_tensors(blank, tensors);
    return std::apply(function, filled);
  };
  std::optional<std::remove_cvref_t<std::invoke_result_t<Function&, Args&...>>> result;
  const Tensors outputs = run_recomputed(
      [&](const Tensors& tensors) { return values_at(differentiable_in(result.emplace(call(tensors)))); },
      [call](const Tensors& tensors) mutable {
        auto again = call(tensors);
        return values_at(differentiable_in(again));
      },
      inputs, module);
  assign(differentiable_in(*result), outputs);
  return std::move(*result);
}

}  // namespace detail

/// Gives what the call gives, but keeps only the arguments for backward, and runs the call again there: with the same
/// random numbers and autocast, and without a second change to the module's buffers. The forms are
///
///     recompute(module, arguments...)            calls module->forward(arguments...)
///     recompute(module, function, arguments...)  calls the function, which uses that module
///     recompute(function, arguments...)          for a function that changes no buffer
///
/// Arguments and results may be tensors, standard containers of them, and other values. The function is copied, and
/// what it captures by reference must live until backward has run.
template <class First, class... Rest>
auto recompute(const First& first, Rest... rest) {
  if constexpr (!detail::AnyModule<First>) {
    return detail::recompute_in<std::decay_t<First>>(std::nullopt, first, std::move(rest)...);
  } else if constexpr (requires { std::invoke(rest...); }) {
    return detail::recompute_in(ModuleView(first), std::move(rest)...);
  } else {
    return detail::recompute_in(ModuleView(first), detail::forward_of(first), std::move(rest)...);
  }
}

}  // namespace etude
