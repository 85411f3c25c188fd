// The further names of tied parameters, for the options that choose parameters by name.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/core/optimizer.hpp"

namespace etude::detail {

inline TiedNames aliases_in(const NamedTensors& tensors) {
  std::map<const void*, std::string> first_names;
  TiedNames aliases;
  for (const auto& [name, tensor] : tensors) {
    if (const auto [first, is_new] = first_names.emplace(tensor.unsafeGetTensorImpl(), name); !is_new) {
      aliases.emplace(first->second, name);
    }
  }
  return aliases;
}

/// The given parameter names, followed by the further names of the tied parameters among them.
inline std::vector<std::string> with_aliases(const std::vector<std::string>& names, const TiedNames& tied) {
  std::vector<std::string> all = names;
  for (const std::string& name : names) {
    for (auto [alias, end] = tied.equal_range(name); alias != end; ++alias) {
      all.push_back(alias->second);
    }
  }
  return all;
}

/// Whether any pattern names the parameter, by any of its names.
inline bool matches_parameter(const std::vector<std::string>& patterns, const std::string& name,
                              const TiedNames& tied) {
  return std::ranges::any_of(with_aliases({name}, tied),
                             [&](const std::string& one) { return any_matches(patterns, one); });
}

}  // namespace etude::detail
