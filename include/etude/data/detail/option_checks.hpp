// Refuses batching options that are out of range. Each check gives its argument back.
#pragma once

#include "etude/data/batching.hpp"
#include "etude/data/corpus_options.hpp"

namespace etude::detail {

inline SamplerOptions check(const SamplerOptions& o) {
  require_option(o.batch_size >= 1, "batch_size", o.batch_size, "at least 1");
  require_option(o.sort_size >= 0, "sort_size", o.sort_size, "0 or more");
  require_option(o.batch_size_sample_max >= 0, "batch_size_sample_max", o.batch_size_sample_max, "0 or more");
  require_option(o.num_shapes >= 0 && o.num_shapes <= 256, "num_shapes", o.num_shapes, "from 0 to 256");
  require_option(o.num_shapes == 0 || o.batch_type != BatchType::token, "num_shapes", o.num_shapes,
                 "0 for batches by token");
  require_option(o.length_jitter >= 0 && o.length_jitter < 1, "length_jitter", o.length_jitter,
                 "at least 0 and below 1");
  require_option(o.length_jitter == 0 || (o.sort_size > 0 && o.num_shapes == 0), "length_jitter", o.length_jitter,
                 "0 unless utterances are sorted, which needs a sort_size and no num_shapes");
  return o;
}

inline LoaderOptions check(const LoaderOptions& o) {
  require_option(o.num_workers >= 0 && o.num_workers <= 1024, "num_workers", o.num_workers, "from 0 to 1024");
  require_option(o.prefetch_factor >= 1 && o.prefetch_factor <= 1024, "prefetch_factor", o.prefetch_factor,
                 "from 1 to 1024");
  return o;
}

inline EpochOptions check(const EpochOptions& o) {
  require_option(o.temperature >= 0.1, "temperature", o.temperature, "at least 0.1");
  require_option(o.epoch_hours >= 0 && o.epoch_hours <= 1e7, "epoch_hours", o.epoch_hours, "from 0 to 10000000");
  require_option(o.epoch_updates >= 0 && o.epoch_updates <= 1000000000, "epoch_updates", o.epoch_updates,
                 "from 0 to 1000000000");
  require_option(o.epoch_updates == 0 || o.epoch_hours == 0, "epoch_updates", o.epoch_updates,
                 "0 when epoch_hours is set");
  require_option(o.open_shards >= 1, "open_shards", o.open_shards, "at least 1");
  require_option(o.shuffle_buffer >= 1 && o.shuffle_buffer <= 1000000, "shuffle_buffer", o.shuffle_buffer,
                 "from 1 to 1000000");
  return o;
}

}  // namespace etude::detail
