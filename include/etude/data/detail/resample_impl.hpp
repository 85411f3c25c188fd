// The definitions for etude/data/resample.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "etude/data/resample.hpp"

namespace etude {

ETUDE_INLINE std::vector<float> resample(const std::vector<float>& input, std::int64_t from, std::int64_t to,
                                         const ResampleOptions& options) {
  detail::require_option(from > 0 && to > 0, "a sample rate", std::min(from, to), "positive");
  detail::require_option(options.lowpass_filter_width >= 1 && options.lowpass_filter_width <= 1024,
                         "lowpass_filter_width", options.lowpass_filter_width, "from 1 to 1024");
  detail::require_option(options.rolloff >= 0.01 && options.rolloff <= 1, "rolloff", options.rolloff, "from 0.01 to 1");
  if (from == to) {
    return input;
  }
  const auto zero_crossings = static_cast<double>(options.lowpass_filter_width);
  const double cutoff = options.rolloff * std::min(1.0, static_cast<double>(to) / static_cast<double>(from));
  const double half_width = zero_crossings / cutoff;
  const auto reach = static_cast<std::int64_t>(std::ceil(half_width));
  const auto tap = [&](double distance) {
    const double angle = std::numbers::pi * distance * cutoff;
    const double window = std::abs(distance) < half_width ? 0.5 + (0.5 * std::cos(angle / zero_crossings)) : 0;
    return static_cast<float>(cutoff * window * (angle == 0 ? 1 : std::sin(angle) / angle));
  };

  // Output samples a period apart fall at the same place between input samples, and share their filter.
  const std::int64_t period = to / std::gcd(from, to);
  std::vector<float> output(((std::ssize(input) * to) + from - 1) / from);
  std::vector<float> filter((2 * reach) + 1);
  for (std::int64_t phase = 0; phase < std::min(period, std::ssize(output)); ++phase) {
    const double offset = static_cast<double>(phase * from % to) / static_cast<double>(to);
    for (std::int64_t k = -reach; k <= reach; ++k) {
      filter[k + reach] = tap(static_cast<double>(k) - offset);
    }
    for (std::int64_t n = phase; n < std::ssize(output); n += period) {
      const std::int64_t centre = n * from / to;
      const std::int64_t first = std::max<std::int64_t>(0, centre - reach);
      const std::int64_t last = std::min(std::ssize(input), centre + reach + 1);
      output[n] = std::inner_product(input.begin() + first, input.begin() + last,
                                     filter.begin() + (first - centre + reach), 0.0F);
    }
  }
  return output;
}

ETUDE_INLINE std::vector<float> change_speed(const std::vector<float>& samples, double factor) {
  detail::require_option(factor >= 0.1 && factor <= 10, "a speed factor", factor, "from 0.1 to 10");
  return resample(samples, std::llround(factor * 1000), 1000);
}

ETUDE_INLINE double draw_speed(const std::vector<double>& factors, Rng& rng) {
  return factors.empty() ? 1 : factors[rng.integer(0, std::ssize(factors) - 1)];
}

}  // namespace etude
