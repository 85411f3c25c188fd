// The definitions for etude/speech/fbank.hpp.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>

#include "etude/speech/fbank.hpp"

namespace etude {

namespace detail {

inline FbankOptions check(const FbankOptions& o) {
  require_option(o.fs >= 4000 && o.fs <= 192000, "fs", o.fs, "from 4000 to 192000");
  require_option(o.n_mels >= 1 && o.n_mels <= 512, "n_mels", o.n_mels, "from 1 to 512");
  require_option(o.frame_length >= 1 && o.frame_length <= 1000, "frame_length", o.frame_length, "from 1 to 1000 ms");
  require_option(o.frame_shift >= 1 && o.frame_shift <= 1000, "frame_shift", o.frame_shift, "from 1 to 1000 ms");
  require_option(o.dither >= 0 && o.dither <= 32768, "dither", o.dither, "from 0 to 32768");
  return o;
}

inline at::Tensor kaldi_window(WindowType type, std::int64_t length) {
  constexpr bool periodic = false;
  switch (type) {
    case WindowType::povey:
      return torch::hann_window(length, periodic, at::kDouble).pow(0.85);
    case WindowType::hamming:
      return torch::hamming_window(length, periodic, at::kDouble);
    case WindowType::hanning:
      return torch::hann_window(length, periodic, at::kDouble);
    case WindowType::blackman:
      return torch::blackman_window(length, periodic, at::kDouble);
    case WindowType::rectangular:
      break;
  }
  return torch::ones({length}, at::kDouble);
}

/// [bins, n_mels]: triangles, evenly spaced on the mel scale from 20 Hz up.
inline at::Tensor kaldi_mel_filters(const FbankOptions& options, std::int64_t fft_size) {
  const auto mel = [](const at::Tensor& hz) { return 1127 * torch::log1p(hz / 700); };
  const at::Tensor bins = mel(torch::linspace(0, options.fs / 2.0, (fft_size / 2) + 1, at::kDouble));
  const at::Tensor low = mel(torch::scalar_tensor(20.0, at::kDouble));
  const at::Tensor place = (bins - low) / (bins[-1] - low) * (options.n_mels + 1);
  const at::Tensor centres = torch::arange(1, options.n_mels + 1);
  return (1 - (place.unsqueeze(1) - centres).abs()).clamp_min(0).to(at::kFloat);
}

}  // namespace detail

inline Fbank::Fbank(const FbankOptions& options)
    : options_(detail::check(options)),
      length_(options.fs * options.frame_length / 1000),
      shift_(options.fs * options.frame_shift / 1000),
      fft_size_(static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(length_)))),
      window_(detail::kaldi_window(options.window, length_).to(at::kFloat)),
      filters_(detail::kaldi_mel_filters(options, fft_size_)) {}

inline std::int64_t Fbank::num_frames(std::int64_t samples) const {
  samples = std::max(samples, length_);
  return options_.snip_edges ? 1 + ((samples - length_) / shift_)
                             : std::max<std::int64_t>(1, (samples + (shift_ / 2)) / shift_);
}

inline at::Tensor Fbank::frames_of(const at::Tensor& signal) const {
  if (options_.snip_edges) {
    return signal.unfold(0, length_, shift_);
  }
  const std::int64_t samples = signal.size(0);
  const std::int64_t first = (shift_ / 2) - (length_ / 2);
  const std::int64_t end = first + ((num_frames(samples) - 1) * shift_) + length_;
  const at::Tensor places = torch::arange(first, end).remainder(2 * samples);
  return signal.index_select(0, places.minimum((2 * samples) - 1 - places)).unfold(0, length_, shift_);
}

inline at::Tensor Fbank::forward(std::vector<float> samples, Rng& rng) const {
  constexpr double preemphasis = 0.97;
  samples.resize(std::max(std::ssize(samples), length_));
  const at::Tensor signal = torch::from_blob(samples.data(), {std::ssize(samples)});
  at::Tensor frames = frames_of(options_.upscale_samples ? signal * 32768 : signal);
  if (is_random()) {
    frames = frames.add(torch::randn(frames.sizes(), rng.generator()), options_.dither);
  }
  frames = frames - frames.mean(1, /*keepdim=*/true);
  const at::Tensor delayed = torch::cat({frames.narrow(1, 0, 1), frames.narrow(1, 0, length_ - 1)}, 1);
  const at::Tensor spectrum = at::fft_rfft(frames.sub(delayed, preemphasis) * window_, fft_size_);
  const at::Tensor power = torch::real(spectrum).square() + torch::imag(spectrum).square();
  const at::Tensor features = power.matmul(filters_).clamp_min(std::numeric_limits<float>::epsilon()).log();
  return Fbank::from_features(features);
}

inline at::Tensor Fbank::from_features(const at::Tensor& features) const {
  const at::Tensor checked = Frontend::from_features(features);
  return options_.subtract_mean ? checked - checked.mean(0) : checked;
}

}  // namespace etude
