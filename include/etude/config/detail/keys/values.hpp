// The kinds of value that several keys take.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cctype>
#include <string>
#include <vector>

#include "etude/config/section.hpp"
#include "etude/core/fit_options.hpp"
#include "etude/formats/text_file.hpp"

namespace etude::detail {

inline void read_dtype(Section& section, const std::string& key, at::ScalarType& dtype) {
  section.choose(key, dtype, {{"bf16", at::kBFloat16}, {"fp16", at::kHalf}, {"fp32", at::kFloat}});
}

inline void read_better(Section& section, Better& better) {
  section.choose("better", better, {{"lower", Better::lower}, {"higher", Better::higher}});
}

inline bool says_none(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text.empty() || text == "none";
}

/// FunASR's lists may also be one text with commas. An item "None" is returned as an empty text.
inline std::vector<std::string> items_of(Section& section, const std::string& key) {
  std::vector<std::string> items;
  for (const std::string& text : section.get(key, std::vector<std::string>{})) {
    for (const std::string& item : split(text, ',')) {
      items.emplace_back(says_none(std::string(trimmed(item))) ? "" : trimmed(item));
    }
  }
  return items;
}

inline std::vector<std::string> patterns_of(Section& section, const std::string& key) {
  std::vector<std::string> items = items_of(section, key);
  std::erase(items, "");
  return items;
}

}  // namespace etude::detail
