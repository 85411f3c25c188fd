// The definitions for etude/speech/ctc_feature_extractors.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "etude/speech/ctc_feature_extractors.hpp"
#include "etude/speech/detail/spectrogram.hpp"

namespace etude {

namespace detail {

inline LogMelOptions check(const LogMelOptions& o) {
  check_sampling_rate(o.sampling_rate);
  require_option(o.n_mels >= 1 && o.n_mels <= 512, "the number of mel bins", o.n_mels, "from 1 to 512");
  require_option(o.n_fft >= 2 && o.n_fft <= 8192 && o.n_fft % 2 == 0, "n_fft", o.n_fft, "even, and from 2 to 8192");
  require_option(o.win_length >= 2 && o.win_length <= o.n_fft, "win_length", o.win_length, "from 2 to n_fft");
  require_option(o.hop_length >= 1 && o.hop_length <= 4000, "hop_length", o.hop_length, "from 1 to 4000");
  return o;
}

/// Hann's window in the middle of the transform's size, as `stft` pads it.
inline at::Tensor centred_hann_window(const LogMelOptions& options, bool periodic) {
  const std::int64_t rest = options.n_fft - options.win_length;
  return at::constant_pad_nd(torch::hann_window(options.win_length, periodic, at::kFloat),
                             {rest / 2, rest - (rest / 2)});
}

/// HTK's and Kaldi's mel scale, apart from its factor.
inline at::Tensor log_scale(const at::Tensor& hz) { return (hz / 700).log1p(); }

inline at::Tensor corners_on_log_scale(double lowest, double highest, std::int64_t filters) {
  return torch::linspace(std::log1p(lowest / 700), std::log1p(highest / 700), filters + 2, at::kDouble);
}

/// A view of the samples, which are first padded with silence to at least so many.
inline at::Tensor padded_signal(std::vector<float>& samples, std::int64_t fewest) {
  samples.resize(std::max(std::ssize(samples), fewest));
  return torch::from_blob(samples.data(), {std::ssize(samples)});
}

}  // namespace detail

inline ParakeetFeatureExtractor::ParakeetFeatureExtractor(const LogMelOptions& options, double preemphasis)
    : options_(detail::check(options)),
      preemphasis_(preemphasis),
      window_(detail::centred_hann_window(options, /*periodic=*/false)),
      filters_(detail::slaney_mel_filters(options.n_mels, options.sampling_rate / 2.0,
                                          detail::bin_frequencies(options.sampling_rate, options.n_fft))) {
  detail::require_option(preemphasis >= 0 && preemphasis <= 1, "preemphasis", preemphasis, "from 0 to 1");
}

inline std::int64_t ParakeetFeatureExtractor::num_frames(std::int64_t samples) const {
  return std::max<std::int64_t>(samples / options_.hop_length, 2);
}

inline at::Tensor ParakeetFeatureExtractor::forward(std::vector<float> samples, Rng& /*rng*/) const {
  const at::Tensor signal = detail::padded_signal(samples, 2 * options_.hop_length);
  const at::Tensor emphasised = signal - (preemphasis_ * at::constant_pad_nd(signal, {1, -1}));
  const at::Tensor frames = at::constant_pad_nd(emphasised, {options_.n_fft / 2, options_.n_fft / 2})
                                .unfold(0, options_.n_fft, options_.hop_length)
                                .narrow(0, 0, num_frames(signal.size(0)));
  const at::Tensor power = detail::power_spectrum(frames * window_, options_.n_fft);
  const at::Tensor levels = (power.matmul(filters_.t()) + 0x1p-24).log();
  return (levels - levels.mean(0)) / (levels.std(0, /*unbiased=*/true) + 1e-5);
}

inline LasrFeatureExtractor::LasrFeatureExtractor(const LogMelOptions& options)
    : options_(detail::check(options)),
      window_(torch::hann_window(options.win_length, /*periodic=*/false, at::kDouble)),
      filters_(detail::triangles(detail::corners_on_log_scale(125, 7500, options.n_mels),
                                 detail::log_scale(detail::bin_frequencies(options.sampling_rate, options.n_fft)))) {}

inline std::int64_t LasrFeatureExtractor::num_frames(std::int64_t samples) const {
  return 1 + (std::max<std::int64_t>(samples - options_.win_length, 0) / options_.hop_length);
}

inline at::Tensor LasrFeatureExtractor::forward(std::vector<float> samples, Rng& /*rng*/) const {
  const at::Tensor frames =
      detail::padded_signal(samples, options_.win_length).unfold(0, options_.win_length, options_.hop_length);
  const at::Tensor power = detail::power_spectrum(frames * window_, options_.n_fft);
  return power.matmul(filters_.t()).clamp_min(1e-5).log().to(at::kFloat);
}

inline GraniteSpeech5FeatureExtractor::GraniteSpeech5FeatureExtractor(const LogMelOptions& options,
                                                                      std::int64_t delta_win_length, double floor)
    : options_(detail::check(options)),
      reach_((delta_win_length - 1) / 2),
      floor_(floor),
      window_(detail::centred_hann_window(options, /*periodic=*/true)),
      filters_(
          detail::triangles(700 * detail::corners_on_log_scale(0, options.sampling_rate / 2.0, options.n_mels).expm1(),
                            detail::bin_frequencies(options.sampling_rate, options.n_fft))
              .to(at::kFloat)) {
  detail::require_option(reach_ >= 1 && reach_ < 50, "delta_win_length", delta_win_length, "from 3 to 100");
  detail::require_option(floor > 0, "logmel_floor_db", floor, "positive");
}

inline std::int64_t GraniteSpeech5FeatureExtractor::num_frames(std::int64_t samples) const {
  return ((std::max({samples, options_.n_fft, options_.hop_length}) / options_.hop_length) + 1) / 2;
}

inline at::Tensor GraniteSpeech5FeatureExtractor::forward(std::vector<float> samples, Rng& /*rng*/) const {
  const std::int64_t count = 2 * num_frames(std::ssize(samples));
  const at::Tensor signal =
      detail::padded_signal(samples, std::max(options_.n_fft, ((count - 1) * options_.hop_length) + 1));
  const at::Tensor frames = at::reflection_pad1d(signal.unsqueeze(0), {options_.n_fft / 2, options_.n_fft / 2})[0]
                                .unfold(0, options_.n_fft, options_.hop_length)
                                .narrow(0, 0, count);
  const at::Tensor power = detail::power_spectrum(frames * window_, options_.n_fft);
  const at::Tensor raw = power.matmul(filters_.t()).clamp_min(1e-10).log10();
  const at::Tensor levels = (raw.maximum(raw.max() - floor_) / 4) + 1;
  // A delta is the slope of the line that fits the frames around its own.
  const at::Tensor offsets = torch::arange(-reach_, reach_ + 1, at::kFloat);
  const at::Tensor around = at::replication_pad1d(levels.t(), {reach_, reach_}).unfold(1, offsets.size(0), 1);
  const at::Tensor deltas = around.matmul(offsets).t() / offsets.square().sum();
  return at::cat({levels, deltas}, 1).reshape({-1, output_size()});
}

inline std::int64_t SeamlessM4TFeatureExtractor::num_frames(std::int64_t samples) const {
  return fbank_.num_frames(std::max(samples, kTwoFrames)) / 2;
}

inline at::Tensor SeamlessM4TFeatureExtractor::forward(std::vector<float> samples, Rng& rng) const {
  samples.resize(std::max<std::int64_t>(std::ssize(samples), kTwoFrames));
  const at::Tensor levels = fbank_.forward(std::move(samples), rng);
  const at::Tensor normal = (levels - levels.mean(0)) / (levels.var(0, /*unbiased=*/true) + 1e-7).sqrt();
  return normal.narrow(0, 0, normal.size(0) / 2 * 2).reshape({-1, output_size()});
}

}  // namespace etude
