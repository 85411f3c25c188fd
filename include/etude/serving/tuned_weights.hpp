// A model's weights before and after training, as a runtime's file has them.
#pragma once

#include <ATen/core/Tensor.h>

#include <set>
#include <string>
#include <vector>

namespace etude {

/// One parameter or buffer of the base model. Its tensors are on the CPU, and may share memory with the modules.
struct TunedWeight {
  /// The name in the base model's `state_dict`, without peft's prefixes.
  std::string name{};
  /// The other names of a tied weight.
  std::vector<std::string> tied_names{};
  /// The values that training started from, with LoRA merged. The served file holds these.
  at::Tensor before{};
  /// The values to serve, with LoRA merged.
  at::Tensor after{};
  /// Whether `after` differs from `before`.
  bool changed = false;
  /// Whether the tensor is a buffer, such as BatchNorm's statistics.
  bool is_buffer = false;
  /// The branches of the model that read the weight in inference, such as a hybrid's CTC head and its decoder. Served
  /// files may lack a branch as a whole. Empty if only training reads the weight.
  std::set<std::string> branches{};
};

/// Every parameter and buffer of the base model, changed or not. A tied weight is listed once.
using TunedWeights = std::vector<TunedWeight>;

}  // namespace etude
