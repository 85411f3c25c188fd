// The parameters that a load of pretrained weights has left as they were, without being told to.
#pragma once

#include <string>
#include <vector>

#include "etude/core/state.hpp"

namespace etude::detail {

/// The name of a parameter that the files of `load_pretrained` have lacked.
inline constexpr const char* kUnloaded = "etude::unloaded";

inline std::vector<std::string> unloaded_among(const NamedTensors& parameters) {
  std::vector<std::string> names;
  for (const auto& [name, parameter] : parameters) {
    if (parameter.name() == kUnloaded) {
      names.push_back(name);
    }
  }
  return names;
}

}  // namespace etude::detail
