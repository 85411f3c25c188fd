// Data parallelism, with a whole copy of the state on each rank.
#pragma once

#include <utility>

#include "etude/parallel/rank_policy.hpp"

namespace etude {

/// The options of DdpPolicy.
struct DdpOptions {
  /// Gradients are reduced in buckets of at most this many megabytes, each as soon as backward has filled it.
  double bucket_mb = 25;
  /// `kBFloat16` or `kFloat16` halve the traffic, and round the sums.
  at::ScalarType reduce_dtype = at::kFloat;
  /// How an epoch ends if ranks have different numbers of batches.
  Uneven uneven = Uneven::train_on_all;
  /// False shares the buffers only before each validation and save, which suits a model whose training reads none.
  bool share_buffers_each_update = true;
  /// Under AmpPolicy, keep the matrices in its dtype, with fp32 master weights beside them, so that forward casts none.
  at::ScalarType working_dtype = at::kFloat;
};

/// Trains on all ranks of a World. Each update equals one process's update on all the ranks' batches joined.
class DdpPolicy : public AnyParallelPolicy {
 public:
  /// On these ranks. Throws InputError for an option that is out of range. It does not communicate until `fit`.
  explicit DdpPolicy(World world, const DdpOptions& options = {})
      : AnyParallelPolicy(std::move(world), detail::common_sharding(options, /*stage=*/0)) {}
};

}  // namespace etude
