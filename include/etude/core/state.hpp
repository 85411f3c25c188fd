// Named tensors and values: how the parts of a run hand over what they hold.
#pragma once

#include <torch/types.h>

#include <concepts>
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

/// A part that has state to keep.
template <class T>
concept Stateful = requires(T& part, const State& state) {
  { std::as_const(part).save_state() } -> std::same_as<State>;
  part.load_state(state);
};

namespace detail {

template <class T>
State state_of(const T& part) {
  if constexpr (Stateful<T>) {
    return part.save_state();
  } else {
    return {};
  }
}

template <class T>
void restore(T& part, const State& state) {
  if constexpr (Stateful<T>) {
    part.load_state(state);
  }
}

}  // namespace detail
}  // namespace etude
