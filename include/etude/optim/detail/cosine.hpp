// The curve of the cosine schedules.
#pragma once

#include <cmath>
#include <numbers>

namespace etude::detail {

/// From `start` at share 0 to `end` at share 1, along half a cosine.
inline double along_cosine(double start, double end, double share) {
  return std::lerp(end, start, (1 + std::cos(std::numbers::pi * share)) / 2);
}

}  // namespace etude::detail
