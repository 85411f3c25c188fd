// The definitions for etude/speech/augment.hpp.
#pragma once

#include <algorithm>
#include <cmath>

#include "etude/speech/augment.hpp"

namespace etude {

namespace detail {

/// `count` rows of `rows`, read `step` apart with linear interpolation.
inline at::Tensor resampled_rows(const at::Tensor& rows, std::int64_t count, double step) {
  const at::Tensor place = (torch::arange(count, at::kFloat) * step).clamp_max(rows.size(0) - 1);
  const at::Tensor below = place.to(at::kLong);
  const at::Tensor above = (below + 1).clamp_max(rows.size(0) - 1);
  return torch::lerp(rows.index_select(0, below), rows.index_select(0, above), place.frac().unsqueeze(1));
}

}  // namespace detail

inline void read_options(Section& section, AugmentOptions& options) {
  section.read_within("time_stretch", options.time_stretch, 0.0, 0.9);
  section.read_within("mel_scale", options.mel_scale, 0.0, 0.9);
  section.read_within("offset", options.offset, 0.0, 10.0);
  section.read_within("num_freq_mask", options.num_freq_mask, 0, 1000);
  section.read_within("max_freq_mask", options.max_freq_mask, 0, 1000);
  section.read_within("num_time_mask", options.num_time_mask, 0, 1000);
  section.read_within("max_time_mask", options.max_time_mask, 0, 100000);
  section.read_within("max_time_mask_ratio", options.max_time_mask_ratio, 0.0, 1.0);
}

inline double draw_stretch(const AugmentOptions& options, Rng& rng) {
  return 1 + rng.uniform(-options.time_stretch, options.time_stretch);
}

inline at::Tensor augment(at::Tensor features, double stretch, std::int64_t min_frames, const AugmentOptions& options,
                          Rng& rng, bool may_lengthen) {
  if (stretch != 1 || (may_lengthen && features.size(0) < min_frames)) {
    const auto frames = static_cast<double>(features.size(0));
    const auto count = std::max<std::int64_t>({std::llround(frames * stretch), min_frames, 1});
    features = detail::resampled_rows(features, count, frames / static_cast<double>(count));
  }
  if (options.mel_scale > 0) {
    const double step = 1 + rng.uniform(-options.mel_scale, options.mel_scale);
    features = features.matmul(detail::resampled_rows(torch::eye(features.size(1)), features.size(1), step).t());
  }
  features = features + rng.uniform(-options.offset, options.offset);

  const auto mask = [&](std::int64_t dim, std::int64_t masks, std::int64_t widest) {
    for (std::int64_t i = 0; i < masks; ++i) {
      const std::int64_t width = rng.integer(0, std::min(widest, features.size(dim)));
      features.narrow(dim, rng.integer(0, features.size(dim) - width), width).zero_();
    }
  };
  mask(1, options.num_freq_mask, options.max_freq_mask);
  const auto share = static_cast<std::int64_t>(options.max_time_mask_ratio * static_cast<double>(features.size(0)));
  mask(0, options.num_time_mask, std::min(options.max_time_mask, share));
  return features;
}

}  // namespace etude
