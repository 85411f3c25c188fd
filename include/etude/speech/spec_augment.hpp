// SpecAugment on a padded batch, as FunASR's SpecAug and SpecAugLFR apply it.
#pragma once

#include <torch/types.h>

#include <array>
#include <cstdint>
#include <optional>

#include "etude/config/section.hpp"
#include "etude/data/padding.hpp"

namespace etude {

/// How a time warp interpolates.
enum class WarpMode : std::uint8_t {
  bicubic,   ///< from four neighbours
  bilinear,  ///< from two neighbours
};

/// FunASR's `specaug_conf`. A range includes its first value, and not its second.
struct SpecAugmentOptions {
  /// Whether to warp time.
  bool apply_time_warp = true;
  /// The most frames by which the warp moves its centre.
  std::int64_t time_warp_window = 5;
  /// How the warp interpolates.
  WarpMode time_warp_mode = WarpMode::bicubic;
  /// Whether to mask bins.
  bool apply_freq_mask = true;
  /// The bins in each frequency mask.
  std::array<std::int64_t, 2> freq_mask_width_range{0, 20};
  /// The number of frequency masks.
  std::int64_t num_freq_mask = 2;
  /// Whether to mask frames.
  bool apply_time_mask = true;
  /// The frames in each time mask. Time masks need either this range or `time_mask_width_ratio_range`.
  std::optional<std::array<std::int64_t, 2>> time_mask_width_range{};
  /// The frames in each time mask, as shares of the batch's longest utterance.
  std::optional<std::array<double, 2>> time_mask_width_ratio_range{};
  /// The number of time masks.
  std::int64_t num_time_mask = 2;
  /// For SpecAugLFR: a frame is a stack of `lfr_rate + 1`, and each frequency mask is repeated in each part.
  std::int64_t lfr_rate = 0;
};

/// Each key is a field's name. One number stands for a range from 0. Throws InputError for a bad value.
inline void read_options(Section& section, SpecAugmentOptions& options);

/// A time warp, frequency masks and time masks. With a generator in the same state, the result is FunASR's.
class SpecAugment {
 public:
  /// Throws InputError for an option that is out of range.
  explicit SpecAugment(const SpecAugmentOptions& options);

  /// Changes [utterances, frames, values] on the CPU in place.
  void apply(const Padded& speech, const at::Generator& generator) const;

 private:
  SpecAugmentOptions options_;
};

}  // namespace etude

#include "etude/speech/detail/spec_augment_impl.hpp"
