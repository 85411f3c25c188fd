// Named tensors and values: how the parts of a run hand over what they hold.
#pragma once

#include <torch/types.h>

#include <concepts>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

namespace etude {

/// Tensors with their names, in the model's order.
using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// All that one part of a run needs in order to go on where it was.
struct State {
  /// Counters and other small values.
  nlohmann::json values = nlohmann::json::object();
  /// The part's own tensors, not copies of them.
  std::map<std::string, at::Tensor> tensors{};
};

/// Where a flat slice lies in a tensor of this shape, counting elements in row-major order.
struct FlatSlice {
  /// The whole tensor's shape.
  std::vector<std::int64_t> shape{};
  /// The place of the slice's first element.
  std::int64_t begin = 0;
};

/// Settings by name, in words, for telling whether two runs are alike.
using Facts = std::map<std::string, std::string>;

/// A part that has state to keep. Tensors come back to `load_state` on the CPU.
template <class T>
concept Stateful = requires(T& part, const State& state) {
  { std::as_const(part).save_state() } -> std::same_as<State>;
  part.load_state(state);
};

}  // namespace etude

#include "etude/core/detail/state_traits.hpp"
