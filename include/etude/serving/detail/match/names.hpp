// Compares a weight's name with its name in a file, where wrappers have added or removed modules.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/core/detail/text.hpp"

namespace etude::detail {

/// "encoder.norm" of "encoder.norm.bias".
inline std::string_view parent_name(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

/// "bias" of "encoder.norm.bias".
inline std::string_view leaf_name(std::string_view name) { return name.substr(name.rfind('.') + 1); }

/// How many modules the longer name has more, if the two can name one weight. They must end in the same module and
/// parameter, and have the same indices of layers.
inline std::optional<std::size_t> name_distance(std::string_view shorter, std::string_view longer) {
  if (shorter.size() > longer.size()) {
    std::swap(shorter, longer);
  }
  if (shorter.empty() || leaf_name(shorter) != leaf_name(longer)) {
    return std::nullopt;
  }
  const bool is_bare = parent_name(shorter).empty() && shorter != "weight" && shorter != "bias";
  if (!is_bare && leaf_name(parent_name(shorter)) != leaf_name(parent_name(longer))) {
    return std::nullopt;
  }
  std::size_t extra = 0;
  for (; !longer.empty(); longer = parent_name(longer)) {
    const std::string_view part = leaf_name(longer);
    if (!shorter.empty() && part == leaf_name(shorter)) {
      shorter = parent_name(shorter);
    } else if (part.find_first_not_of("0123456789") == std::string_view::npos) {
      return std::nullopt;
    } else {
      ++extra;
    }
  }
  return shorter.empty() ? std::optional(extra) : std::nullopt;
}

/// The distance to the nearest of several names.
inline std::optional<std::size_t> name_distance(std::string_view name, const std::vector<std::string>& names) {
  std::optional<std::size_t> nearest;
  for (const std::string& other : names) {
    if (const auto distance = name_distance(name, other); distance && (!nearest || *distance < *nearest)) {
      nearest = distance;
    }
  }
  return nearest;
}

}  // namespace etude::detail
