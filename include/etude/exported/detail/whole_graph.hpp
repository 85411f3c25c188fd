// Runs the whole of an exported program, with its loss, under `graphed`.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

#include "etude/exported/detail/bound_program.hpp"
#include "etude/exported/detail/segments.hpp"

namespace etude::detail::pt2 {

/// Whether a graph computes with a tensor's value on the host, as it does to take the greatest length for a size.
inline bool reads_values(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return is_one_of(aten_name(node), {"item.default", "_local_scalar_dense.default"}) ||
           std::ranges::any_of(node.graphs, [](const auto& nested) { return reads_values(*nested); });
  });
}

/// Whether a graph chooses at random which of its parts to run, as with layer drop.
inline bool has_random_branches(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.is_random_branch ||
           std::ranges::any_of(node.graphs, [](const auto& nested) { return has_random_branches(*nested); });
  });
}

/// A BoundProgram's Caller. The checks of the inputs stay outside, and so run for each batch. A template only so that a
/// program without an exported model does not compile the wrapper.
template <class Lazy = void>
class WholeGraph {
 public:
  /// `trained` has the places of the outputs that keep their gradients; if it is empty, all do.
  WholeGraph(torch::nn::Module& root, std::vector<std::size_t> trained)
      : root_(std::shared_ptr<torch::nn::Module>(std::shared_ptr<void>(), &root)),  // the root owns this object
        trained_(std::move(trained)) {}

  Values operator()(const BoundProgram& program, const BoundProgram::Body& body, const Values& inputs) const {
    // The two numbers tell the programs apart, and a program's callers.
    const auto function = [&](const SegmentValues::Packed& packed, std::size_t /*program*/, bool /*all_trained*/) {
      return SegmentValues::pack(run(body, SegmentValues::unpack(packed, {}), program.program().written_inputs()), {});
    };
    return SegmentValues::unpack(graphed_in(root_, program.constants(), function, SegmentValues::pack(inputs, {}),
                                            std::hash<const BoundProgram*>()(&program), trained_.empty()),
                                 {});
  }

 private:
  Values run(const BoundProgram::Body& body, Values inputs, const std::vector<bool>& written) const {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (written[i]) {
        inputs[i] = inputs[i].toTensor().clone();
      }
    }
    Values outputs = body(inputs);
    for (std::size_t i = 0; i < outputs.size() && !trained_.empty(); ++i) {
      if (outputs[i].isTensor() && outputs[i].toTensor().requires_grad() && std::ranges::count(trained_, i) == 0) {
        outputs[i] = outputs[i].toTensor().detach();
      }
    }
    return outputs;
  }

  ModuleView root_;
  std::vector<std::size_t> trained_;
};

}  // namespace etude::detail::pt2
