// The definitions for etude/parallel/fsdp_policy.hpp.
#pragma once

#include <cstdint>
#include <utility>

#include "etude/parallel/fsdp_policy.hpp"

namespace etude {

ETUDE_INLINE FsdpPolicy::FsdpPolicy(World world, const FsdpOptions& options)
    : AnyParallelPolicy(std::move(world), sharding_of(options)) {}

ETUDE_INLINE detail::Sharding FsdpPolicy::sharding_of(const FsdpOptions& options) {
  const bool hybrid = options.strategy == FsdpStrategy::hybrid_shard;
  detail::require_option(hybrid ? options.group_size >= 1 : options.group_size == 0, "group_size", options.group_size,
                         "at least 1 for hybrid_shard, and 0 otherwise");
  const int stage = options.strategy == FsdpStrategy::shard_grad_op ? 2 : 3;
  detail::Sharding sharding = detail::common_sharding(options, stage);
  sharding.group_size = options.group_size;
  sharding.offload_optimizer = options.offload;
  sharding.offload_weights = options.offload && stage == 3;
  sharding.units = options.units;
  sharding.prefetch = options.prefetch;
  return sharding;
}

}  // namespace etude
