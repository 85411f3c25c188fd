// FunASR's `dataset_conf`.
#pragma once

#include "etude/config/options.hpp"

namespace etude {

/// How to filter, batch and load the training data.
struct DataOptions {
  LengthLimits limits{.max_source_length = 2048, .max_target_length = 2048, .max_token_length = 2200};
  SamplerOptions sampler{.sort_size = 0};
  LoaderOptions loader{.num_workers = 4};
  /// The number of slices, for a SlicedLoader.
  std::int64_t data_split_num = 1;
  /// The factors for `draw_speed`.
  std::vector<double> speed_perturb{};
  /// What to pad tokens and features with.
  std::int64_t int_pad_value = -1;
  double float_pad_value = 0;

  /// The sampler for validation: in one order, and leaving nothing out.
  SamplerOptions validation_sampler() const;
};

void read_options(Section& section, DataOptions& options);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/detail/config/dataset_impl.hpp"
#endif
