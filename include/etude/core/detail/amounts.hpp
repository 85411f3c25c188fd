// Counts and durations as a person would say them.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "etude/core/detail/text.hpp"

namespace etude::detail {

/// "1 batch", or "12,500 batches".
inline std::string count_in_words(std::int64_t count, const std::string& noun) {
  std::string digits = std::to_string(count);
  for (std::int64_t at = std::ssize(digits) - 3; at > 0; at -= 3) {
    digits.insert(at, ",");
  }
  const char* plural = noun == "batch" ? "es" : "s";
  return concat(digits, " ", noun, count == 1 ? "" : plural);
}

/// "3.4 seconds", "13.7 minutes" or "960 hours".
inline std::string duration_in_words(double hours) {
  const auto in = [](double value, const char* unit) {
    const double steps = value < 1 ? 100 : 10;
    const double rounded = std::round(value * steps) / steps;
    return concat(value < 100 ? concat(rounded) : concat(std::llround(value)), " ", unit, rounded == 1 ? "" : "s");
  };
  if (hours * 60 < 2) {
    return in(hours * 3600, "second");
  }
  return hours < 1 ? in(hours * 60, "minute") : in(hours, "hour");
}

}  // namespace etude::detail
