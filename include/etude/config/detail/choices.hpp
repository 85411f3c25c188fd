// The words that several keys take.
#pragma once

#include <torch/types.h>

#include <string>

#include "etude/config/section.hpp"
#include "etude/core/fit_options.hpp"

namespace etude::detail {

inline void read_dtype(Section& section, const std::string& key, at::ScalarType& dtype) {
  section.choose(key, dtype, {{"bf16", at::kBFloat16}, {"fp16", at::kHalf}, {"fp32", at::kFloat}});
}

inline void read_better(Section& section, Better& better) {
  section.choose("better", better, {{"lower", Better::lower}, {"higher", Better::higher}});
}

}  // namespace etude::detail
