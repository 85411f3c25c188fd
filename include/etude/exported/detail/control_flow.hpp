// The operators that run a nested graph: `no_grad` and `autocast` scopes, and `torch.cond`.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <utility>

#include "etude/core/detail/batch_info.hpp"
#include "etude/exported/detail/autocast_scope.hpp"
#include "etude/exported/detail/operators.hpp"
#include "etude/segment/detail/replay.hpp"

namespace etude::detail::pt2 {

/// Runs a node's graph on what follows the node's own arguments.
inline void run_nested(const Graph& graph, Values& stack, std::ptrdiff_t own_arguments, const RunContext& context) {
  stack.erase(stack.begin(), stack.begin() + own_arguments);
  stack = graph.run(std::move(stack), context);
}

inline bool requires_grad(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().requires_grad();
}

/// Runs the way that a random branch has drawn, and tells the trainer which gradients the draw has taken away.
inline void run_random_way(const Graph& way, Values& stack, const RunContext& context, BatchInfo& batch) {
  const auto is_trained = [&](std::size_t input) {
    return input + 1 < stack.size() && requires_grad(stack[input + 1]);
  };
  const bool skips_layer = std::ranges::any_of(way.unread_inputs, is_trained);
  run_nested(way, stack, 1, context);
  batch.skipped_layer = batch.skipped_layer || skips_layer;
  batch.may_lack_gradient = batch.may_lack_gradient || (skips_layer && std::ranges::none_of(stack, requires_grad));
}

/// The kernel for such a node, whose operands are flattened. `scope` is what an autocast scope has to know.
inline Kernel control_flow_kernel(const Node& shape, AutocastScope scope) {
  const std::string name = split(shape.target, '.').back();
  const auto is = [&](const char* wanted, std::size_t graphs, std::size_t own_arguments) {
    expect(name != wanted || (shape.graphs.size() == graphs && shape.operands.size() >= own_arguments),
           "a scope or a branch lacks a part");
    return name == wanted;
  };
  if (is("wrap_with_set_grad_enabled", 1, 1)) {
    return [](const Node& node, Values& stack, const RunContext& context) {
      const at::AutoGradMode mode(stack[0].toBool());
      const UncachedCasts uncached;  // older versions of LibTorch would reuse a cast that has no gradient
      run_nested(*node.graphs[0], stack, 1, context);
    };
  }
  if (is("wrap_with_autocast", 1, AutocastScope::kOwnArguments)) {
    const Aliases aliases(*shape.graphs[0]);
    for (const Slot input : shape.graphs[0]->inputs) {
      scope.written.push_back(aliases.is_written_from(input, 0));
    }
    return scope;
  }
  if (is("cond", 2, 1)) {
    return [](const Node& node, Values& stack, const RunContext& context) {
      const bool chosen = (stack[0].isTensor() ? stack[0].toTensor().item() : stack[0].toScalar()).toBool();
      const Graph& way = *node.graphs[chosen ? 0 : 1];
      if (node.is_random_branch && BatchInfo::in_forward != nullptr && at::GradMode::is_enabled()) {
        run_random_way(way, stack, context, *BatchInfo::in_forward);
      } else {
        run_nested(way, stack, 1, context);
      }
    };
  }
  refuse_operator(shape.target);
}

}  // namespace etude::detail::pt2
