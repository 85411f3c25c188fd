// The settings that the parallel policies hand to their one strategy.
#pragma once

#include <cstdint>
#include <string>

#include "etude/core/error.hpp"
#include "etude/core/state.hpp"
#include "etude/parallel/sharding.hpp"

namespace etude::detail {

struct Sharding {
  /// ZeRO's: from 1 the optimizer's state is sharded, from 2 the gradients, and at 3 the weights.
  int stage = 0;
  /// Ranks that share one copy; 0 is all of them.
  int group_size = 0;
  double bucket_bytes = 25e6;
  at::ScalarType reduce_dtype = at::kFloat;
  at::ScalarType working_dtype = at::kFloat;
  bool offload_optimizer = false;
  bool offload_weights = false;
  bool overlap = true;
  UnitOptions units{};
  /// At stage 3, parameters with fewer elements stay whole.
  std::int64_t persistent_below = 0;
  bool prefetch = true;
  Uneven uneven = Uneven::train_on_all;
  bool share_buffers_each_update = true;
  /// For validation alone: every parameter counts as frozen.
  bool forward_only = false;

  int shards(int ranks) const {
    if (group_size > 0 && ranks % group_size != 0) {
      throw InputError(concat("group_size is ", group_size, ", but it must divide the number of ranks, ", ranks));
    }
    const int group = group_size > 0 ? group_size : ranks;
    return stage == 0 ? 1 : group;
  }

  /// Whether the optimizer steps slices of flat copies, instead of the user's own tensors.
  bool flattens() const { return stage > 0 || working_dtype != at::kFloat || offload_optimizer; }

  Facts facts() const {
    return {{"the parallel policy's stage", concat(stage)},
            {"the parallel policy's options",
             concat(group_size, " ", reduce_dtype, " ", working_dtype, " ", offload_optimizer, offload_weights, overlap,
                    prefetch, uneven == Uneven::train_on_all, share_buffers_each_update)}};
  }
};

inline void require_float_dtype(const std::string& name, at::ScalarType dtype) {
  require_option(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf, name, dtype,
                 "kFloat32, kBFloat16 or kFloat16");
}

/// From the fields that the options of all three policies have.
template <class Options>
Sharding common_sharding(const Options& options, int stage) {
  require_option(options.bucket_mb > 0, "bucket_mb", options.bucket_mb, "positive");
  require_float_dtype("reduce_dtype", options.reduce_dtype);
  require_float_dtype("working_dtype", options.working_dtype);
  return {.stage = stage,
          .bucket_bytes = options.bucket_mb * 1e6,
          .reduce_dtype = options.reduce_dtype,
          .working_dtype = options.working_dtype,
          .uneven = options.uneven,
          .share_buffers_each_update = options.share_buffers_each_update};
}

}  // namespace etude::detail
