// Fully sharded data parallelism.
#pragma once

#include <cstdint>
#include <utility>

#include "etude/parallel/rank_policy.hpp"

namespace etude {

/// What FsdpPolicy shards.
enum class FsdpStrategy : std::uint8_t {
  full_shard,     ///< the weights, the gradients and the optimizer's state
  shard_grad_op,  ///< the gradients and the optimizer's state
  hybrid_shard,   ///< all three, within groups of `group_size` ranks that are replicas of each other
};

/// The options of FsdpPolicy. The last five are those of DdpOptions.
struct FsdpOptions {
  /// Which state is sharded.
  FsdpStrategy strategy = FsdpStrategy::full_shard;
  /// For `hybrid_shard`: usually the GPUs of one machine.
  int group_size = 0;
  /// The parts of the model whose weights are gathered together.
  UnitOptions units{};
  /// Gather the unit that came next the last time, while the current unit is in use.
  bool prefetch = true;
  /// Keep the optimizer's state, its step and the sharded weights on the host.
  bool offload = false;
  /// Gradients are reduced in buckets of this size while backward runs.
  double bucket_mb = 25;
  /// `kBFloat16` or `kFloat16` halve the traffic, and round the sums.
  at::ScalarType reduce_dtype = at::kFloat;
  /// How an epoch ends if ranks have different numbers of batches.
  Uneven uneven = Uneven::train_on_all;
  /// Share the buffers after each update, and not only before a validation or a save.
  bool share_buffers_each_update = true;
  /// The dtype of the weights that the model computes with. The optimizer steps fp32 copies.
  at::ScalarType working_dtype = at::kFloat;
};

/// Trains as DdpPolicy does, but each rank keeps only its part of the state. A unit's weights are gathered when an
/// operator names one of them, in forward and in backward, and are freed after.
class FsdpPolicy : public AnyParallelPolicy {
 public:
  /// On these ranks. Throws InputError for an option that is out of range. It does not communicate until `fit`.
  explicit FsdpPolicy(World world, const FsdpOptions& options = {})
      : AnyParallelPolicy(std::move(world), sharding_of(options)) {}

 private:
  static detail::Sharding sharding_of(const FsdpOptions& options) {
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
};

}  // namespace etude
