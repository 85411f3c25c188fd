// Changes a signal's sample rate, or its speed.
#pragma once

#include <cstdint>
#include <vector>

#include "etude/core/random.hpp"

namespace etude {

/// The filter of `resample`, under torchaudio's names.
struct ResampleOptions {
  /// The sinc's zero crossings on each side.
  std::int64_t lowpass_filter_width = 32;
  /// The cutoff, as a share of the lower rate's Nyquist frequency.
  double rolloff = 0.97;
};

/// torchaudio's default filter. FunASR, WeNet and transformers serve their models with it, so `read_audio` uses it.
inline constexpr ResampleOptions kTorchaudioFilter{.lowpass_filter_width = 6, .rolloff = 0.99};

/// Band-limited interpolation with a Hann-windowed sinc. Throws InputError for a rate that is not positive, or a bad
/// option.
std::vector<float> resample(const std::vector<float>& input, std::int64_t from, std::int64_t to,
                            const ResampleOptions& options = {});

/// The signal played `factor` times as fast, which changes its pitch too, as sox's `speed` does. Throws InputError
/// unless the factor is from 0.1 to 10.
std::vector<float> change_speed(const std::vector<float>& samples, double factor);

/// One of the factors, or 1 if there are none.
double draw_speed(const std::vector<double>& factors, Rng& rng);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/resample_impl.hpp"
#endif
