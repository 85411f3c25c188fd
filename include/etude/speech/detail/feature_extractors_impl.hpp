// The definitions for etude/speech/feature_extractors.hpp.
#pragma once

#include <algorithm>

#include "etude/speech/detail/spectrogram.hpp"
#include "etude/speech/feature_extractors.hpp"

namespace etude {

namespace detail {

inline WhisperFeatureOptions check(const WhisperFeatureOptions& o) {
  check_sampling_rate(o.sampling_rate);
  require_option(o.feature_size >= 1 && o.feature_size <= 512, "feature_size", o.feature_size, "from 1 to 512");
  require_option(o.n_fft >= 2 && o.n_fft <= 4000, "n_fft", o.n_fft, "from 2 to 4000");
  require_option(o.hop_length >= 1 && o.hop_length <= 4000, "hop_length", o.hop_length, "from 1 to 4000");
  require_option(o.chunk_length >= 1 && o.chunk_length <= 600, "chunk_length", o.chunk_length, "from 1 to 600");
  require_option(o.dither >= 0 && o.dither <= 1, "dither", o.dither, "from 0 to 1");
  return o;
}

/// Whisper's filters end at 8 kHz, whatever the sampling rate.
inline at::Tensor slaney_mel_filters(const WhisperFeatureOptions& options) {
  return slaney_mel_filters(options.feature_size, 8000, bin_frequencies(options.sampling_rate, options.n_fft));
}

}  // namespace detail

inline WhisperFeatureExtractor::WhisperFeatureExtractor(const WhisperFeatureOptions& options)
    : options_(detail::check(options)),
      window_(torch::hann_window(options.n_fft, at::kFloat)),
      filters_(detail::slaney_mel_filters(options)) {}

inline std::int64_t WhisperFeatureExtractor::fitted(std::int64_t samples) const {
  const std::int64_t least = options_.pad_to_chunk ? max_samples() : std::max(options_.n_fft, options_.hop_length);
  return std::clamp(samples, least, max_samples());
}

inline at::Tensor WhisperFeatureExtractor::forward(std::vector<float> samples, Rng& rng) const {
  samples.resize(fitted(std::ssize(samples)));
  at::Tensor signal = torch::from_blob(samples.data(), {1, std::ssize(samples)});
  if (is_random()) {
    signal = signal.add(torch::randn(signal.sizes(), rng.generator()), options_.dither);
  }
  const at::Tensor frames = at::reflection_pad1d(signal, {options_.n_fft / 2, options_.n_fft / 2})[0]
                                .unfold(0, options_.n_fft, options_.hop_length)
                                .narrow(0, 0, std::ssize(samples) / options_.hop_length);
  const at::Tensor power = detail::power_spectrum(frames * window_, options_.n_fft);
  const at::Tensor levels = power.matmul(filters_.t()).clamp_min(1e-10).log10();
  return (levels.maximum(levels.max() - 8) + 4) / 4;  // 80 dB below the loudest counts as silence
}

inline Wav2Vec2FeatureExtractor::Wav2Vec2FeatureExtractor(const Wav2Vec2FeatureOptions& options) : options_(options) {
  detail::check_sampling_rate(options.sampling_rate);
  detail::require_option(options.epsilon > 0, "epsilon", options.epsilon, "positive");
}

inline at::Tensor Wav2Vec2FeatureExtractor::forward(std::vector<float> samples, Rng& /*rng*/) const {
  samples.resize(num_frames(std::ssize(samples)));
  const at::Tensor signal = torch::from_blob(samples.data(), {std::ssize(samples), 1});
  return options_.do_normalize ? (signal - signal.mean()) / (signal.var(/*unbiased=*/false) + options_.epsilon).sqrt()
                               : signal.clone();
}

}  // namespace etude
