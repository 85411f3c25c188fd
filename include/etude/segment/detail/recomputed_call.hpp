// Runs a function so that backward runs it again.
#pragma once

#include <optional>
#include <tuple>

#include "etude/core/model.hpp"
#include "etude/segment/detail/node.hpp"

namespace etude::detail {

/// Runs the segment with a graph, only to learn which weights the segment uses, and then frees the graph. `first`
/// does that run, and `again` the run in backward. Both return only the results that have a gradient.
template <class = void>
Tensors run_recomputed(const Segment& first, Segment again, const Tensors& inputs,
                       const std::optional<ModuleView>& module);

template <class T>
std::vector<at::Tensor*> differentiable_in(T& result) {
  std::vector<at::Tensor*> places = tensors_in(result);
  std::erase_if(places, [](const at::Tensor* place) { return !place->requires_grad(); });
  return places;
}

template <class Function, class... Args>
auto recompute_in(const std::optional<ModuleView>& module, const Function& given, Args... args) {
  Function function = given;  // NOLINT(performance-unnecessary-copy-initialization): the function may be mutable
  if (!at::GradMode::is_enabled()) {
    return std::invoke(function, args...);
  }
  std::tuple<Args...> blank{std::move(args)...};
  const Tensors inputs = take_tensors(blank);  // autograd keeps the real tensors, and frees them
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

}  // namespace etude::detail
