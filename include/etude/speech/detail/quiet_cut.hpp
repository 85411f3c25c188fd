// Where to cut a long recording so that no word is split.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

namespace etude::detail {

/// The loudness of each run of `hop` frames, on a log scale. The frames are samples, as [count, 1], or log spectra.
inline at::Tensor levels_of(const at::Tensor& frames, std::int64_t hop) {
  const at::Tensor runs = frames.narrow(0, 0, frames.size(0) / hop * hop).reshape({frames.size(0) / hop, -1}).cpu();
  return frames.size(1) == 1 ? (runs.to(at::kFloat).var(1, /*unbiased=*/false) + 1e-10).log() : runs.mean(1);
}

/// A place from `shortest` to `longest` among the frames: the middle of the first pause that follows some sound. A
/// pause is nearly as quiet as the quietest place of that range, so speech without a pause is cut at a quiet place.
inline std::int64_t quiet_cut(const at::Tensor& frames, double frames_per_second, std::int64_t shortest,
                              std::int64_t longest) {
  constexpr double kPauseSeconds = 0.3;
  constexpr double kPauseShare = 0.15;  // of the way from the quietest place to the loudest
  const std::int64_t hop = std::max<std::int64_t>(1, std::llround(frames_per_second / 100));
  const std::int64_t first = (shortest + hop - 1) / hop;
  const std::int64_t last = std::min(longest, frames.size(0) - hop) / hop;
  if (first >= last) {
    return longest;
  }
  const std::int64_t reach =
      std::min<std::int64_t>(std::llround(kPauseSeconds / 2 * frames_per_second / static_cast<double>(hop)), last / 16);
  const at::Tensor smooth = at::avg_pool1d(levels_of(frames, hop).to(at::kFloat).nan_to_num().unsqueeze(0),
                                           {(2 * reach) + 1}, {1}, {reach}, false, /*count_include_pad=*/false);
  const std::span<const float> levels(smooth.const_data_ptr<float>(), last + 1);
  const double quietest = std::ranges::min(levels.subspan(first));
  const double bar = std::lerp(quietest, std::ranges::max(levels), kPauseShare);
  const auto is_quiet = [bar](float level) { return level <= bar; };
  const auto sound = std::ranges::find_if_not(levels, is_quiet);
  auto begin = std::find_if(std::max(sound, levels.begin() + first), levels.end(), is_quiet);
  if (begin == levels.end()) {  // all that is quiet comes before the sound
    begin = levels.begin() + first;
  }
  const auto end = std::find_if_not(begin, levels.end(), is_quiet);
  return std::min(last, (begin - levels.begin()) + ((end - begin) / 2)) * hop;
}

}  // namespace etude::detail
