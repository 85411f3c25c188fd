// Random changes to one utterance's normalised features: warps, an offset, and masks.
#pragma once

#include <torch/types.h>

#include <cstdint>

#include "etude/config/section.hpp"
#include "etude/core/random.hpp"

namespace etude {

/// The options of `augment`. The defaults change nothing.
struct AugmentOptions {
  /// The length is multiplied by 1 plus or minus at most this.
  double time_stretch = 0;
  /// The mel axis is scaled by 1 plus or minus at most this, as by another vocal tract.
  double mel_scale = 0;
  /// At most this is added to or taken from every value, as by another volume.
  double offset = 0;
  /// The masks over mel bins.
  std::int64_t num_freq_mask = 0;
  /// The most bins in each mask.
  std::int64_t max_freq_mask = 15;
  /// The masks over time.
  std::int64_t num_time_mask = 0;
  /// The most frames in each mask.
  std::int64_t max_time_mask = 20;
  /// The widest time mask, as a share of the utterance.
  double max_time_mask_ratio = 0.1;
};

/// Each key is a field's name. Throws InputError for a bad value.
inline void read_options(Section& section, AugmentOptions& options);

/// A factor for the length. Use one factor for a whole batch, so that its utterances stay alike in length.
inline double draw_stretch(const AugmentOptions& options, Rng& rng);

/// A changed copy of [frames, mels], which no stretch makes shorter than `min_frames`. `may_lengthen` is for features
/// that a change of speed has made shorter than `min_frames`.
inline at::Tensor augment(at::Tensor features, double stretch, std::int64_t min_frames, const AugmentOptions& options,
                          Rng& rng, bool may_lengthen = false);

}  // namespace etude

#include "etude/speech/detail/augment_impl.hpp"
