// The definitions for etude/speech/spec_augment.hpp.
#pragma once

#include <algorithm>
#include <string>

#include "etude/speech/spec_augment.hpp"

namespace etude {

namespace detail {

/// `range` is an array of two `T`, which may be optional.
template <class T, class Range>
void read_range(Section& section, const std::string& key, Range& range) {
  if (section.has(key)) {
    range =
        section.raw(key).is_array() ? section.get(key, std::array<T, 2>{}) : std::array<T, 2>{0, section.get(key, T{})};
  }
}

template <class T>
void check_range(const char* name, const std::array<T, 2>& range) {
  require_option(0 <= range[0] && range[0] < range[1] && range[1] <= 1e9, name,
                 concat("[", range[0], ", ", range[1], "]"), "two rising numbers from 0 up");
}

/// Moves one frame of [utterances, frames, values] by at most `window`, and stretches the frames on each side to fit.
inline void warp_time(const at::Tensor& batch, std::int64_t window, WarpMode mode, const at::Generator& generator) {
  const std::int64_t frames = batch.size(1);
  if (frames <= 2 * window) {
    return;
  }
  const auto from = torch::randint(window, frames - window, {1}, generator, at::kLong).item<std::int64_t>();
  const auto to = torch::randint(from - window, from + window, {1}, generator, at::kLong).item<std::int64_t>() + 1;
  const auto resized = [&](const at::Tensor& part, std::int64_t length) {
    const std::array size{length, batch.size(2)};
    return mode == WarpMode::bicubic ? at::upsample_bicubic2d(part.unsqueeze(1), size, /*align_corners=*/false)
                                     : at::upsample_bilinear2d(part.unsqueeze(1), size, /*align_corners=*/false);
  };
  batch.copy_(
      at::cat({resized(batch.slice(1, 0, from), to), resized(batch.slice(1, from), frames - to)}, 2).squeeze(1));
}

/// Zeroes `count` bands along `dim` in each utterance, and again at the same place in each of that axis's other
/// `parts`.
inline void mask_bands(const at::Tensor& batch, std::int64_t dim, const std::array<std::int64_t, 2>& range,
                       std::int64_t count, std::int64_t parts, const at::Generator& generator) {
  if (count == 0 || range[0] >= range[1]) {
    return;
  }
  const std::int64_t part_size = batch.size(dim) / parts;
  const at::Tensor widths = torch::randint(range[0], range[1], {batch.size(0), count}, generator, at::kLong);
  const std::int64_t places = std::max<std::int64_t>(1, part_size - widths.max().item<std::int64_t>());
  const at::Tensor starts = torch::randint(0, places, widths.sizes(), generator, at::kLong);
  for (std::int64_t mask = 0; mask < widths.numel(); ++mask) {
    const at::Tensor utterance = batch[mask / count];
    for (std::int64_t part = 0; part < parts; ++part) {
      const std::int64_t start = starts.data_ptr<std::int64_t>()[mask] + (part * part_size);
      utterance.slice(dim - 1, start, start + widths.data_ptr<std::int64_t>()[mask]).zero_();
    }
  }
}

}  // namespace detail

inline void read_options(Section& section, SpecAugmentOptions& options) {
  section.read("apply_time_warp", options.apply_time_warp);
  section.read("time_warp_window", options.time_warp_window);
  section.choose("time_warp_mode", options.time_warp_mode,
                 {{"bicubic", WarpMode::bicubic}, {"bilinear", WarpMode::bilinear}});
  section.read("apply_freq_mask", options.apply_freq_mask);
  detail::read_range<std::int64_t>(section, "freq_mask_width_range", options.freq_mask_width_range);
  section.read("num_freq_mask", options.num_freq_mask);
  section.read("apply_time_mask", options.apply_time_mask);
  detail::read_range<std::int64_t>(section, "time_mask_width_range", options.time_mask_width_range);
  detail::read_range<double>(section, "time_mask_width_ratio_range", options.time_mask_width_ratio_range);
  section.read("num_time_mask", options.num_time_mask);
  section.read("lfr_rate", options.lfr_rate);
}

inline SpecAugment::SpecAugment(const SpecAugmentOptions& options) : options_(options) {
  for (const auto& [name, value] : {std::pair{"num_freq_mask", options.num_freq_mask},
                                    {"num_time_mask", options.num_time_mask},
                                    {"lfr_rate", options.lfr_rate}}) {
    detail::require_option(value >= 0 && value <= 1000, name, value, "from 0 to 1000");
  }
  if (options.apply_time_warp) {
    detail::require_option(options.time_warp_window >= 1 && options.time_warp_window <= 100000, "time_warp_window",
                           options.time_warp_window, "from 1 to 100000");
  }
  if (options.apply_freq_mask) {
    detail::check_range("freq_mask_width_range", options.freq_mask_width_range);
  }
  if (!options.apply_time_mask) {
    return;
  }
  if (options.time_mask_width_range.has_value() == options.time_mask_width_ratio_range.has_value()) {
    throw InputError(
        "apply_time_mask is on, and needs either time_mask_width_range or time_mask_width_ratio_range: set one of "
        "them");
  }
  if (options.time_mask_width_range) {
    detail::check_range("time_mask_width_range", *options.time_mask_width_range);
  } else {
    detail::check_range("time_mask_width_ratio_range", *options.time_mask_width_ratio_range);
  }
}

inline void SpecAugment::apply(const Padded& speech, const at::Generator& generator) const {
  detail::require_option(speech.values.dim() == 3 && speech.values.size(0) == std::ssize(speech.sizes) &&
                             !speech.sizes.empty() && speech.values.is_cpu(),
                         "the batch to augment", speech.values.sizes(), "[utterances, frames, values] on the CPU");
  const auto [shortest, longest] = std::ranges::minmax(speech.sizes);
  const at::Tensor batch = speech.values.narrow(1, 0, longest);
  if (options_.apply_time_warp && shortest == longest) {  // FunASR then warps them all alike
    detail::warp_time(batch, options_.time_warp_window, options_.time_warp_mode, generator);
  } else if (options_.apply_time_warp) {
    for (std::int64_t i = 0; i < batch.size(0); ++i) {
      detail::warp_time(batch.narrow(0, i, 1).narrow(1, 0, speech.sizes[i]), options_.time_warp_window,
                        options_.time_warp_mode, generator);
    }
  }
  if (options_.apply_freq_mask) {
    detail::mask_bands(batch, 2, options_.freq_mask_width_range, options_.num_freq_mask, options_.lfr_rate + 1,
                       generator);
  }
  if (options_.apply_time_mask) {
    std::array<std::int64_t, 2> range = options_.time_mask_width_range.value_or(std::array<std::int64_t, 2>{});
    for (std::size_t i = 0; i < 2 && options_.time_mask_width_ratio_range; ++i) {
      const double share = std::min(1.0, (*options_.time_mask_width_ratio_range)[i]);
      range[i] = static_cast<std::int64_t>(share * static_cast<double>(batch.size(1)));
    }
    detail::mask_bands(batch, 1, range, options_.num_time_mask, 1, generator);
  }
}

}  // namespace etude
