// What Hugging Face's front ends share: the power spectrum, and filters on the mel scales.
#pragma once

#include <torch/types.h>

#include <cmath>
#include <cstdint>

#include "etude/core/detail/checks.hpp"

namespace etude::detail {

inline void check_sampling_rate(int rate) {
  require_option(rate >= 4000 && rate <= 192000, "sampling_rate", rate, "from 4000 to 192000");
}

/// [frames, bins], for frames that have been windowed.
inline at::Tensor power_spectrum(const at::Tensor& frames, std::int64_t n_fft) {
  const at::Tensor spectrum = at::fft_rfft(frames, n_fft);
  return torch::real(spectrum).square() + torch::imag(spectrum).square();
}

/// [filters, bins]: each triangle has the height 1, and reaches from its corner to the corner after the next.
inline at::Tensor triangles(const at::Tensor& corners, const at::Tensor& bins) {
  const at::Tensor low = corners.slice(0, 0, -2).unsqueeze(1);
  const at::Tensor peak = corners.slice(0, 1, -1).unsqueeze(1);
  const at::Tensor high = corners.slice(0, 2).unsqueeze(1);
  return at::minimum((bins - low) / (peak - low), (high - bins) / (high - peak)).clamp_min(0);
}

/// Each bin's frequency, in Hz.
inline at::Tensor bin_frequencies(int sampling_rate, std::int64_t n_fft) {
  return torch::linspace(0, sampling_rate / 2, (n_fft / 2) + 1, at::kDouble);
}

/// [count, bins]: triangles of equal area up to `highest` Hz. Slaney's mel scale is linear below 1 kHz, which is 15
/// mel, and from there takes 27 mel for each factor of 6.4.
inline at::Tensor slaney_mel_filters(std::int64_t count, double highest, const at::Tensor& bins) {
  const double per_mel = std::log(6.4) / 27;
  const at::Tensor mels = torch::linspace(0, 15 + (std::log(highest / 1000) / per_mel), count + 2, at::kDouble);
  const at::Tensor corners = at::where(mels < 15, mels * 200 / 3, 1000 * ((mels - 15) * per_mel).exp());
  return (triangles(corners, bins) * 2 / (corners.slice(0, 2) - corners.slice(0, 0, -2)).unsqueeze(1)).to(at::kFloat);
}

}  // namespace etude::detail
