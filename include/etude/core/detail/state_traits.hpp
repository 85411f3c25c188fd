// Saves and restores the state of a part of any type, and the private types in the parts' interfaces.
#pragma once

#include <c10/util/Type.h>

#include "etude/core/state.hpp"

namespace etude::detail {

/// Marks a member as etude's alone, so that no member of a user's type is mistaken for that member.
struct Internal {};

using Shape = std::vector<std::int64_t>;

/// A parameter group, as a run describes it at its start.
struct GroupInfo {
  std::vector<std::string> parameters{};
  double weight_decay = 0;
};

/// The key of a part's state: its `state_name`, or else the name of its type.
template <class T>
std::string name_of_type() {
  if constexpr (requires { std::string(T::state_name); }) {
    return std::string(T::state_name);
  } else {
    return c10::demangle(typeid(T).name());
  }
}

/// State that is silently not saved would spoil a resume, so a near miss does not compile.
template <class T>
constexpr void check_stateful() {
  static_assert(Stateful<T> || !(
                                   requires { &T::save_state; } || requires { &T::load_state; }),
                "etude: to keep its state, a part needs both `etude::State save_state() const` and `void "
                "load_state(const etude::State&)`");
}

template <class T>
State state_of(const T& part) {
  check_stateful<T>();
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

}  // namespace etude::detail
