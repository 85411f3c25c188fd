// The definitions for etude/checkpoint/freeze.hpp.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "etude/checkpoint/freeze.hpp"

namespace etude::detail {

ETUDE_INLINE bool is_trained_by_lora(const std::string& name, const std::vector<std::string>& names, LoraBias bias) {
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  if (has("lora_") || has("cif") || (bias == LoraBias::all && has("bias"))) {
    return true;
  }
  const std::string layer = name.substr(0, name.rfind('.') + 1);
  return bias == LoraBias::lora_only && name == layer + "bias" &&
         std::ranges::any_of(names, [&](const std::string& other) { return other.starts_with(layer + "lora_"); });
}

}  // namespace etude::detail
