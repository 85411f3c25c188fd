// The further names of tied parameters, for the options that choose parameters by name.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/core/state.hpp"

namespace etude::detail {

/// From a tied parameter's first name to each of its others.
using Aliases = std::multimap<std::string, std::string>;

/// Set while an optimizer is bound. It is given each parameter once, and may be wrapped in any of a user's types.
inline thread_local Aliases bound_aliases;

inline Aliases aliases_in(const NamedTensors& tensors) {
  std::map<const void*, std::string> first_names;
  Aliases aliases;
  for (const auto& [name, tensor] : tensors) {
    if (const auto [first, is_new] = first_names.emplace(tensor.unsafeGetTensorImpl(), name); !is_new) {
      aliases.emplace(first->second, name);
    }
  }
  return aliases;
}

/// These parameters' names, and their further ones.
inline std::vector<std::string> with_aliases(const std::vector<std::string>& names) {
  std::vector<std::string> all = names;
  for (const std::string& name : names) {
    for (auto [alias, end] = bound_aliases.equal_range(name); alias != end; ++alias) {
      all.push_back(alias->second);
    }
  }
  return all;
}

/// Whether any pattern names the parameter, by any of its names.
inline bool matches_parameter(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(with_aliases({name}), [&](const std::string& one) { return any_matches(patterns, one); });
}

}  // namespace etude::detail
