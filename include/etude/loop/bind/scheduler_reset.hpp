// Lets a scheduler with state start each call to `fit` afresh.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "etude/core/state.hpp"

namespace etude::detail {

class SchedulerReset {
 public:
  /// Restores the state that the scheduler had before the last `fit`, unless the user has changed the scheduler since.
  template <class T>
  void before_fit([[maybe_unused]] T& scheduler) {
    if constexpr (Stateful<T>) {
      const State now = scheduler.save_state();
      const bool untouched = std::exchange(left_, std::nullopt).value_or(now.values) == now.values;
      if (found_ && untouched && !(now.values.empty() && now.tensors.empty())) {
        scheduler.load_state(copy_of(*found_));
      } else {
        found_ = copy_of(now);
      }
    }
  }

  template <class T>
  void after_fit([[maybe_unused]] const T& scheduler) {
    if constexpr (Stateful<T>) {
      left_.emplace(scheduler.save_state().values);
    }
  }

 private:
  static State copy_of(State state) {
    for (auto& [name, tensor] : state.tensors) {
      tensor = tensor.defined() ? tensor.detach().cpu().clone() : tensor;
    }
    return state;
  }

  std::optional<State> found_;
  std::optional<nlohmann::json> left_;
};

}  // namespace etude::detail
