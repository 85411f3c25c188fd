// Finds the tensors that go into a segment and come out of it.
#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <cstdint>
#include <string>
#include <unordered_set>
#include <vector>

#include "etude/core/batch.hpp"
#include "etude/core/error.hpp"

namespace etude::detail {

/// The places of the tensors in a tensor, or in standard containers of them.
template <class T>
std::vector<at::Tensor*> tensors_in(T& value) {
  std::vector<at::Tensor*> places;
  for_each_leaf(value, [&]<class Leaf>(Leaf& leaf) {
    if constexpr (std::same_as<Leaf, at::Tensor>) {
      if (leaf.defined()) {
        places.push_back(&leaf);
      }
    }
  });
  return places;
}

/// What a segment's graph reaches.
struct Reach {
  /// `start` is `at::sequence_number::peek()` from before the segment ran. `wrapper` is for messages.
  Reach(const std::vector<at::Tensor>& outputs, std::uint64_t start, const std::string& wrapper) {
    std::vector<torch::autograd::Edge> open;
    open.reserve(outputs.size());
    for (const at::Tensor& output : outputs) {
      open.push_back(torch::autograd::impl::gradient_edge(output));
    }
    for (std::unordered_set<const void*> seen; !open.empty();) {
      const auto node = open.back().function;
      open.pop_back();
      if (!node || !seen.insert(node.get()).second) {
        continue;
      }
      if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node.get())) {
        leaves.push_back(leaf->variable);
      } else if (node->sequence_nr() < start) {
        throw Error(wrapper + ": the segment uses a tensor that has a gradient and is not among its arguments (from " +
                    node->name() + "): pass it as an argument");
      } else {
        batch_norm = batch_norm || node->name().find("BatchNorm") != std::string::npos;
        open.insert(open.end(), node->next_edges().begin(), node->next_edges().end());
      }
    }
  }

  /// The weights, and those of the arguments that need a gradient.
  std::vector<at::Tensor> leaves{};
  bool batch_norm = false;
};

}  // namespace etude::detail
