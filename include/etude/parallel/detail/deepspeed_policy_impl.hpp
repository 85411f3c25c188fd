// The definitions for etude/parallel/deepspeed_policy.hpp.
#pragma once

#include <concepts>
#include <cstdint>
#include <utility>

#include "etude/parallel/deepspeed_policy.hpp"

namespace etude {

ETUDE_INLINE DeepSpeedLikePolicy::DeepSpeedLikePolicy(World world, const DeepSpeedOptions& options)
    : AnyParallelPolicy(std::move(world), sharding_of(options)) {}

ETUDE_INLINE detail::Sharding DeepSpeedLikePolicy::sharding_of(const DeepSpeedOptions& options) {
  detail::require_option(options.stage >= 0 && options.stage <= 3, "stage", options.stage, "0, 1, 2 or 3");
  detail::require_option(!options.offload_weights || (options.stage == 3 && options.offload_optimizer),
                         "offload_weights", "on", "off, unless the stage is 3 and the optimizer is offloaded too");
  detail::Sharding sharding = detail::common_sharding(options, options.stage);
  sharding.offload_optimizer = options.offload_optimizer;
  sharding.offload_weights = options.offload_weights;
  sharding.overlap = options.overlap;
  sharding.units = options.units;
  sharding.persistent_below = options.persistent_below;
  sharding.prefetch = options.prefetch;
  return sharding;
}

}  // namespace etude
