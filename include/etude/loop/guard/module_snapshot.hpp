// Takes back what a hook does to the module's saved state.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "etude/core/detail/tensor_memory.hpp"
#include "etude/loop/guard/write_values.hpp"

namespace etude::detail {

/// The values of weights and saved buffers, on the CPU, and which weights are frozen.
class ModuleSnapshot {
 public:
  /// Without `whole_weights`, the weights are sharded, and any edit of them is refused.
  ModuleSnapshot(const NamedTensors& weights, const NamedTensors& buffers, bool whole_weights) {
    for (const auto& [name, weight] : weights) {
      trainable_.push_back(weight.requires_grad());
      if (whole_weights) {
        keep(name, weight);
      }
    }
    for (const auto& [name, buffer] : buffers) {
      if (is_persistent(buffer)) {
        keep(name, buffer);
      }
    }
  }

  void restore_values(const NamedTensors& tensors) const {
    for (const auto& [name, tensor] : tensors) {
      if (const auto kept = values_.find(name); kept != values_.end() && kept->second.sizes() == tensor.sizes()) {
        write_values(tensor, kept->second);
      }
    }
  }

  void restore_freezing(const NamedTensors& weights) const {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      weights[i].second.set_requires_grad(trainable_[i]);
    }
  }

 private:
  void keep(const std::string& name, const at::Tensor& tensor) {
    if (is_dense(tensor)) {
      values_[name] = tensor.detach().to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
    }
  }

  std::map<std::string, at::Tensor> values_;
  std::vector<bool> trainable_;
};

}  // namespace etude::detail
