// The seed of each random draw in a run.
#pragma once

#include <cstdint>

#include "etude/core/random.hpp"

namespace etude::detail {

/// What a random number is for, so that no two uses share a sequence. Changing a value changes every run.
enum class Draw : std::uint8_t {
  order = 1,
  augmentation = 2,
  source = 3,
  training = 4,
  validation = 5,
  noise = 6,
  slice = 7,
  pass = 8,
  window = 9
};

/// The seed for one use at one place in the run.
inline std::uint64_t derive_seed(std::uint64_t seed, Draw draw, std::int64_t epoch, std::int64_t index) {
  for (const std::int64_t part : {static_cast<std::int64_t>(draw), epoch, index}) {
    seed = Rng(seed).bits() ^ static_cast<std::uint64_t>(part);
  }
  return Rng(seed).bits();
}

}  // namespace etude::detail
