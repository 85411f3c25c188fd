// Activation checkpointing.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <concepts>
#include <functional>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "etude/core/model.hpp"
#include "etude/segment/leaves.hpp"
#include "etude/segment/replay.hpp"

namespace etude {
namespace detail {

using Tensors = std::vector<at::Tensor>;

/// From a segment's tensor arguments to those of its results that have a gradient.
using Segment = std::function<Tensors(const Tensors&)>;

inline Tensors detached(const Tensors& tensors) {
  Tensors copies(tensors.size());
  std::ranges::transform(tensors, copies.begin(),
                         [](auto& tensor) { return tensor.detach().requires_grad_(tensor.requires_grad()); });
  return copies;
}

/// One node that stands for a whole segment. Its inputs are the segment's arguments and its weights, so each weight
/// gets its gradient once and in the usual way, which the parallel policies rely on.
struct Recomputed : torch::autograd::Function<Recomputed> {
  struct Recipe : torch::CustomClassHolder {
    Recipe(Segment run, Circumstances before) : segment(std::move(run)), circumstances(std::move(before)) {}
    Segment segment;
    Circumstances circumstances;
    Tensors weights;
    Tensors results;  // on their way out
  };

  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                         const c10::intrusive_ptr<Recipe>& recipe) {
    context->set_materialize_grads(false);
    context->save_for_backward(inputs.slice(0, inputs.size() - recipe->weights.size()).vec());
    context->saved_data["recipe"] = c10::IValue::make_capsule(recipe);
    return std::exchange(recipe->results, {});
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    const auto recipe = c10::static_intrusive_pointer_cast<Recipe>(context->saved_data["recipe"].toCapsule());
    Tensors inputs = detached(context->get_saved_variables());
    const Circumstances present = recipe->circumstances.now();
    const auto put_back = c10::make_scope_exit([&] { present.restore(); });
    const Tensors results = replay(*recipe, inputs);
    if (results.size() != grads.size()) {
      throw Error(
          "etude::recompute: the segment gave other results the second time: it may depend only on its arguments, "
          "its module and LibTorch's default generator");
    }
    inputs.insert(inputs.end(), recipe->weights.begin(), recipe->weights.end());
    Tensors all = gradients(results, grads, inputs);
    all.emplace_back();  // for the recipe
    return all;
  }

 private:
  static Tensors replay(const Recipe& recipe, const Tensors& inputs) {
    // Autocast is a part of the thread's dispatch keys, which this puts back before the segment's backward.
    const c10::impl::ForceDispatchKeyGuard keys(c10::impl::tls_local_dispatch_key_set());
    const at::AutoGradMode with_grad(true);
    const UncachedCasts uncached;
    recipe.circumstances.restore();
    return recipe.segment(inputs);
  }

  static Tensors gradients(const Tensors& results, const Tensors& grads, const Tensors& inputs) {
    Tensors roots;
    Tensors seeds;
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (grads[i].defined()) {
        roots.push_back(results[i]);
        seeds.push_back(grads[i]);
      }
    }
    Tensors wanted = inputs;
    std::erase_if(wanted, [](const at::Tensor& input) { return !input.requires_grad(); });
    const Tensors found = roots.empty()
                              ? Tensors(wanted.size())
                              : torch::autograd::grad(roots, wanted, seeds, false, false, /*allow_unused=*/true);
    Tensors all(inputs.size());
    for (std::size_t i = 0, next = 0; i < inputs.size(); ++i) {
      all[i] = inputs[i].requires_grad() ? found[next++] : at::Tensor();
    }
    return all;
  }
};

/// Runs the segment with a graph, only to learn which weights it uses, and then lets the graph go. `first` does that
/// run.
inline Tensors run_recomputed(const Segment& first, Segment again, Tensors inputs,
                              const std::optional<ModuleView>& module) {
  const auto on_device = std::ranges::find_if(inputs, [](const at::Tensor& input) { return !input.is_cpu(); });
  const auto recipe = c10::make_intrusive<Recomputed::Recipe>(
      std::move(again), Circumstances(on_device != inputs.end() ? on_device->device() : at::kCPU,
                                      module ? module->buffers() : NamedTensors{}));
  {
    const UncachedCasts uncached;
    const Tensors own = detached(inputs);
    const std::uint64_t start = at::sequence_number::peek();
    const Tensors results = first(own);
    Reach reach(results, start, "etude::recompute");
    if (reach.batch_norm && !module) {
      throw Error(
          "etude::recompute: the segment has a BatchNorm, whose statistics would be updated twice: name its "
          "module, as in recompute(module, function, arguments...)");
    }
    std::erase_if(reach.leaves, [&](const at::Tensor& leaf) {
      return std::ranges::any_of(own, [&](const at::Tensor& input) { return input.is_same(leaf); });
    });
    recipe->weights = std::move(reach.leaves);
    for (const at::Tensor& result : results) {
      recipe->results.push_back(result.variable_data());  // unlike detach(), it keeps no view's base, and so no graph
    }
  }
  inputs.insert(inputs.end(), recipe->weights.begin(), recipe->weights.end());
  return recipe->results.empty() ? Tensors{} : Recomputed::apply(at::TensorList(inputs), recipe);
}

template <class T>
std::vector<at::Tensor*> differentiable_in(T& result) {
  std::vector<at::Tensor*> places = tensors_in(result);
  std::erase_if(places, [](const at::Tensor* place) { return !place->requires_grad(); });
  return places;
}

inline Tensors values_at(const std::vector<at::Tensor*>& places) {
  Tensors values(places.size());
  std::ranges::transform(places, values.begin(), [](const at::Tensor* place) { return *place; });
  return values;
}

inline void assign(const std::vector<at::Tensor*>& places, const Tensors& values) {
  for (std::size_t i = 0; i < places.size(); ++i) {
    *places[i] = values.at(i);
  }
}

template <class Function, class... Args>
auto recompute_in(const std::optional<ModuleView>& module, const Function& given, Args... args) {
  Function function = given;  // NOLINT(performance-unnecessary-copy-initialization): it may be a mutable one
  if (!at::GradMode::is_enabled()) {
    return std::invoke(function, args...);
  }
  std::tuple<Args...> blank{std::move(args)...};
  const Tensors inputs = values_at(tensors_in(blank));
  assign(tensors_in(blank), Tensors(inputs.size(), at::empty({0})));  // autograd keeps the real ones, and frees them
  auto call = [function, blank](const Tensors& tensors) mutable {
    std::tuple<Args...> filled = blank;
    assign(tensors_in(filled), tensors);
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
    const auto forward = [module = first](auto&... args) mutable { return module->forward(args...); };
    return detail::recompute_in(ModuleView(first), forward, std::move(rest)...);
  }
}

}  // namespace etude
