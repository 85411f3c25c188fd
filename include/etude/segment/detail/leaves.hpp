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

using Tensors = std::vector<at::Tensor>;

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

/// Gives a value's tensors, and leaves stand-ins without memory in their places.
template <class T>
Tensors take_tensors(T& value) {
  const std::vector<at::Tensor*> places = tensors_in(value);
  Tensors taken = values_at(places);
  assign(places, Tensors(places.size(), at::empty({0})));
  return taken;
}

template <class T>
T with_tensors(T value, const Tensors& tensors) {
  assign(tensors_in(value), tensors);
  return value;
}

/// The same memory, as leaves of a new graph.
inline Tensors detached(const Tensors& tensors) {
  Tensors copies(tensors.size());
  std::ranges::transform(tensors, copies.begin(),
                         [](auto& tensor) { return tensor.detach().requires_grad_(tensor.requires_grad()); });
  return copies;
}

inline Tensors joined(Tensors first, const Tensors& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline bool holds(const Tensors& tensors, const at::Tensor& one) {
  return std::ranges::any_of(tensors, [&](const at::Tensor& other) { return other.is_same(one); });
}

/// The leaves that a segment's autograd graph reaches.
struct GraphLeaves {
  /// `start` is `at::sequence_number::peek()` from before the segment ran. `wrapper` is for messages.
  GraphLeaves(const std::vector<at::Tensor>& outputs, std::uint64_t start, const std::string& wrapper) {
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

  Tensors weights(const Tensors& arguments) const {
    Tensors others = leaves;
    std::erase_if(others, [&](const at::Tensor& leaf) { return holds(arguments, leaf); });
    return others;
  }

  /// The weights, and the arguments that need a gradient.
  std::vector<at::Tensor> leaves{};
  bool batch_norm = false;
};

}  // namespace etude::detail
