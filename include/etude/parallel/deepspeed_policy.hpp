// ZeRO's stages, as DeepSpeed offers them.
#pragma once

#include <concepts>
#include <cstdint>
#include <utility>

#include "etude/core/run.hpp"
#include "etude/parallel/rank_policy.hpp"

namespace etude {

/// The options of DeepSpeedLikePolicy. The last five are those of DdpOptions.
struct DeepSpeedOptions {
  /// 1 shards the optimizer's state, 2 the gradients too, and 3 the weights too. 0 is DdpPolicy.
  int stage = 2;
  /// Keep the optimizer's state and the master weights on the host, and step there.
  bool offload_optimizer = false;
  /// At stage 3, with the optimizer offloaded: keep the sharded weights on the host too.
  bool offload_weights = false;
  /// Go on with backward while gradients are being reduced.
  bool overlap = true;
  /// At stage 3, the parts of the model whose weights are gathered together.
  UnitOptions units{};
  /// At stage 3, a parameter with fewer values than this is never freed.
  std::int64_t persistent_below = 0;
  /// At stage 3, gather a unit before it is needed.
  bool prefetch = true;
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

struct DeepSpeedFile;  // in config/

/// Trains as DdpPolicy does, with the state sharded over the ranks up to the chosen stage.
class DeepSpeedLikePolicy : public AnyParallelPolicy {
 public:
  /// On these ranks. Throws InputError for an option that is out of range. It does not communicate until `fit`.
  explicit DeepSpeedLikePolicy(World world, const DeepSpeedOptions& options = {})
      : AnyParallelPolicy(std::move(world), sharding_of(options)) {}

  /// `fit` is then refused if its options are at odds with the file's. (A template, so that braces mean the options.)
  template <std::same_as<DeepSpeedFile> File>
  DeepSpeedLikePolicy(World world, const File& file) : DeepSpeedLikePolicy(std::move(world), file.options) {
    set_start([file](Run& run) { file.check(run); });
  }

 private:
  static detail::Sharding sharding_of(const DeepSpeedOptions& options) {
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
};

}  // namespace etude
