// FunASR's `dataset_conf`.
#pragma once

#include <cstdint>
#include <vector>

#include "etude/data/loader.hpp"
#include "etude/data/wave_augment_options.hpp"

namespace etude {

/// How to filter, batch and load the training data.
struct DataOptions {
  /// The lengths that training keeps. See also `default_limits`.
  LengthLimits limits{.max_source_length = 2048, .max_target_length = 2048, .max_token_length = 2200};
  /// How utterances are batched.
  SamplerOptions sampler{.sort_size = 0};
  /// The workers.
  LoaderOptions loader{.num_workers = 4};
  /// The number of slices, for a SlicedLoader.
  std::int64_t data_split_num = 1;
  /// The factors for `draw_speed`.
  std::vector<double> speed_perturb{};
  /// The value with which tokens are padded.
  std::int64_t int_pad_value = -1;
  /// The value with which features are padded.
  double float_pad_value = 0;
  /// A plain manifest that is larger than this is read through an index, as shards and features always are.
  double index_above_mb = 64;
  /// For a corpus that is read through an index.
  CorpusOptions corpus{};
  /// For such corpora's mixtures and epochs.
  EpochOptions epochs{};
  /// A maximum in `limits` that has the same value here is a default, and not the user's choice. A SpeechDataset lifts
  /// the defaults if they would leave out over 1% of a corpus's hours. Set this to `{}` to have all `limits` obeyed.
  LengthLimits default_limits =
      limits.max_source_length == 2048 && limits.max_token_length == 2200 ? limits : LengthLimits{};
  /// Whether leaving out the utterances that are longer than `batch_size` is such a default too.
  bool may_keep_oversized = true;
  /// The share of a training corpus's hours that may be left out because the model cannot take the utterances.
  double max_left_out_share = 0.2;
  /// Whether stored features may be on another scale than the other input, or than the front end's CMVN.
  bool allow_mixed_scales = false;
  /// Reverberation, noise and gain, which a SpeechDataset applies in training after the change of speed.
  WaveAugmentOptions wave_augment{};

  /// The sampler for validation: in one order, and leaving nothing out.
  SamplerOptions validation_sampler() const {
    SamplerOptions options = sampler;
    options.shuffle = false;
    options.keep_oversized = true;
    options.num_shapes = 0;
    options.length_jitter = 0;
    return options;
  }
};

}  // namespace etude
