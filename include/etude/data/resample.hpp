// Changes a signal's sample rate, or its speed.
#pragma once

#include <cstdint>
#include <vector>

#include "etude/core/random.hpp"

namespace etude {

/// Band-limited interpolation with a Hann-windowed sinc. Throws InputError for a rate that is not positive.
std::vector<float> resample(const std::vector<float>& input, std::int64_t from, std::int64_t to);

/// The signal played `factor` times as fast, which changes its pitch too, as sox's `speed` does. Throws InputError
/// unless the factor is from 0.1 to 10.
std::vector<float> change_speed(const std::vector<float>& samples, double factor);

/// One of the factors, or 1 if there are none.
double draw_speed(const std::vector<double>& factors, Rng& rng);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/resample_impl.hpp"
#endif
