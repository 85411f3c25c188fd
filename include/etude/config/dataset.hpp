// FunASR's `dataset_conf`.
#pragma once

#include "etude/config/options.hpp"

namespace etude {

/// How to filter, batch and load the training data.
struct DataOptions {
  /// The lengths that training keeps.
  LengthLimits limits{.max_source_length = 2048, .max_target_length = 2048, .max_token_length = 2200};
  /// How utterances are batched.
  SamplerOptions sampler{.sort_size = 0};
  /// The workers.
  LoaderOptions loader{.num_workers = 4};
  /// The number of slices, for a SlicedLoader.
  std::int64_t data_split_num = 1;
  /// The factors for `draw_speed`.
  std::vector<double> speed_perturb{};
  /// What to pad tokens with.
  std::int64_t int_pad_value = -1;
  /// What to pad features with.
  double float_pad_value = 0;
  /// A plain manifest that is larger than this is read through an index, as shards and features always are.
  double index_above_mb = 64;
  /// For a corpus that is read through an index.
  CorpusOptions corpus{};
  /// For such corpora's mixtures and epochs.
  EpochOptions epochs{};

  /// The sampler for validation: in one order, and leaving nothing out.
  SamplerOptions validation_sampler() const;
};

/// Sets the fields of DataOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, DataOptions& options);

/// Reads the keys of `dataset_conf` that set `index_above_mb`, `corpus` and `epochs`. Throws InputError.
void read_corpus_options(Section& section, DataOptions& options);

/// The corpora under a key: one path, or a list of paths and of objects with a `path`, a `name` and a `weight`. Throws
/// InputError.
std::vector<CorpusSpec> corpora_from(Section& section, const std::string& key);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/dataset_impl.hpp"
#endif
