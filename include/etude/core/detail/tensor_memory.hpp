// Properties of a module's tensors: whether a buffer is saved, and which tensors share memory.
#pragma once

#include <algorithm>

#include "etude/core/error.hpp"
#include "etude/core/state.hpp"

namespace etude::detail {

/// A tensor keeps its name through `set_data`, and so through a move to another device.
inline constexpr const char* kNonPersistent = "etude::non_persistent";

inline bool is_persistent(const at::Tensor& buffer) { return buffer.name() != kNonPersistent; }

/// The name of a parameter that `load_pretrained` has loaded.
inline constexpr const char* kPretrained = "etude::pretrained";

/// The names of a BatchNorm's `running_mean`: once `freeze` has chosen the layer, and while an update has to normalise
/// with the layer's statistics.
inline constexpr const char* kFrozenStatistics = "etude::frozen_statistics";
inline constexpr const char* kHeldStatistics = "etude::held_statistics";

/// Whether a tensor can be written in place, which an expanded or a sparse tensor cannot.
inline bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.is_non_overlapping_and_dense();
}

/// The pairs of tensors that have memory in common, as `set_data` can leave them.
inline std::vector<std::pair<std::string, std::string>> sharing_memory(const NamedTensors& tensors) {
  const auto first_byte = [](const at::Tensor& tensor) { return tensor.storage_offset() * tensor.element_size(); };
  const auto end_byte = [&](const at::Tensor& tensor) {
    return first_byte(tensor) + (tensor.numel() * tensor.element_size());
  };
  std::map<const void*, NamedTensors> by_storage;
  std::vector<std::pair<std::string, std::string>> pairs;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.has_storage() || tensor.numel() == 0 || !tensor.is_non_overlapping_and_dense()) {
      continue;
    }
    NamedTensors& earlier = by_storage[tensor.storage().unsafeGetStorageImpl()];
    for (const auto& [other_name, other] : earlier) {
      if (first_byte(tensor) < end_byte(other) && first_byte(other) < end_byte(tensor)) {
        pairs.emplace_back(other_name, name);
      }
    }
    earlier.emplace_back(name, tensor);
  }
  return pairs;
}

/// Throws if a trained tensor shares its memory with another tensor, since `action` would untie the two.
inline void require_own_memory(const NamedTensors& tensors, const std::string& action) {
  for (const std::pair<std::string, std::string>& pair : sharing_memory(tensors)) {
    const auto is_trained = [&](const auto& entry) {
      return (entry.first == pair.first || entry.first == pair.second) && entry.second.requires_grad();
    };
    if (std::ranges::any_of(tensors, is_trained)) {
      throw Error(concat("'", pair.first, "' and '", pair.second, "' share their memory, as set_data makes them, and ",
                         action, " would untie them: to tie them, register one and the same tensor under both names"));
    }
  }
}

}  // namespace etude::detail
