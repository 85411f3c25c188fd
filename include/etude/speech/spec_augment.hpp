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
enum class WarpMode : std::uint8_t { bicubic, bilinear };

/// FunASR's `specaug_conf`. A range has its first value, and not its second.
struct SpecAugmentOptions {
  bool apply_time_warp = true;
  std::int64_t time_warp_window = 5;
  WarpMode time_warp_mode = WarpMode::bicubic;
  bool apply_freq_mask = true;
  std::array<std::int64_t, 2> freq_mask_width_range{0, 20};
  std::int64_t num_freq_mask = 2;
  bool apply_time_mask = true;
  /// Time masks need one of these two: widths in frames, or as shares of the batch's longest utterance.
  std::optional<std::array<std::int64_t, 2>> time_mask_width_range{};
  std::optional<std::array<double, 2>> time_mask_width_ratio_range{};
  std::int64_t num_time_mask = 2;
  /// For SpecAugLFR: a frame is a stack of `lfr_rate + 1`, and each frequency mask is repeated in all of them.
  std::int64_t lfr_rate = 0;
};

/// Each key is a field's name. One number stands for a range from 0.
inline void read_options(Section& section, SpecAugmentOptions& options);

/// A time warp, frequency masks and time masks. With a generator in the same state, it gives what FunASR's gives.
class SpecAugment {
 public:
  explicit SpecAugment(const SpecAugmentOptions& options);

  /// Changes [utterances, frames, values] on the CPU in place.
  void apply(const Padded& speech, const at::Generator& generator) const;

 private:
  SpecAugmentOptions options_;
};

}  // namespace etude

#include "etude/detail/speech/spec_augment_impl.hpp"
