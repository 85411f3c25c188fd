// How a parallel policy holds a run's weights and gradients.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "etude/core/module_view.hpp"
#include "etude/core/state.hpp"

namespace etude::detail {

/// Stands between backward and the optimizer for the length of a run. This one serves a single device.
class Engine {
 public:
  explicit Engine(const ModuleView& module) : parameters_(module.parameters()), grads_(parameters_.size()) {
    drop_gradients();
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { drop_gradients(); }

  /// The tensors that the optimizer steps.
  const NamedTensors& parameters() const { return parameters_; }

  /// The window's summed gradients: one per parameter, dense and with its strides, or undefined where it was not used.
  std::span<const at::Tensor> gradients() {
    for (std::size_t i = 0; i < grads_.size(); ++i) {
      const at::Tensor& weight = parameters_[i].second;
      grads_[i] = weight.grad();
      // The fused kernels walk memory without looking at strides.
      if (grads_[i].defined() && (grads_[i].is_sparse() || grads_[i].strides() != weight.strides())) {
        grads_[i] = at::empty_strided(weight.sizes(), weight.strides(), weight.options()).copy_(grads_[i].to_dense());
      }
    }
    return grads_;
  }

  /// Frees the gradients, so that the next backward can hand over its own without a copy.
  void drop_gradients() {
    for (std::size_t i = 0; i < grads_.size(); ++i) {
      parameters_[i].second.mutable_grad().reset();
      grads_[i].reset();
    }
  }

 private:
  NamedTensors parameters_;
  std::vector<at::Tensor> grads_;
};

}  // namespace etude::detail
