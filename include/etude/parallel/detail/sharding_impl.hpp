// The definitions for etude/parallel/sharding.hpp.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "etude/parallel/sharding.hpp"

namespace etude::detail {

ETUDE_INLINE int Sharding::shards(int ranks) const {
  if (group_size > 0 && ranks % group_size != 0) {
    throw InputError(concat("group_size is ", group_size, ", but it must divide the number of ranks, ", ranks));
  }
  const int group = group_size > 0 ? group_size : ranks;
  return stage == 0 ? 1 : group;
}

ETUDE_INLINE Facts Sharding::facts() const {
  return {{"the parallel policy's stage", concat(stage)},
          {"the parallel policy's options",
           concat(group_size, " ", reduce_dtype, " ", working_dtype, " ", offload_optimizer, offload_weights, overlap,
                  prefetch, uneven == Uneven::train_on_all, share_buffers_each_update)}};
}

ETUDE_INLINE void require_float_dtype(const std::string& name, at::ScalarType dtype) {
  require_option(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf, name, dtype,
                 "kFloat32, kBFloat16 or kFloat16");
}

}  // namespace etude::detail
