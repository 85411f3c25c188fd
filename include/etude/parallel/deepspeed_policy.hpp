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
  /// At stage 3: the units; the size below which a parameter is never freed; and whether to gather a unit ahead.
  UnitOptions units{};
  std::int64_t persistent_below = 0;
  bool prefetch = true;
  double bucket_mb = 25;
  at::ScalarType reduce_dtype = at::kFloat;
  Uneven uneven = Uneven::train_on_all;
  bool share_buffers_each_update = false;
  at::ScalarType working_dtype = at::kFloat;
};

struct DeepSpeedFile;  // in config/

/// Trains as DdpPolicy does, with the state sharded over the ranks up to the chosen stage.
class DeepSpeedLikePolicy : public AnyParallelPolicy {
 public:
  explicit DeepSpeedLikePolicy(World world, const DeepSpeedOptions& options = {});

  /// `fit` is then refused if its options are at odds with the file's. (A template, so that braces mean the options.)
  template <std::same_as<DeepSpeedFile> File>
  DeepSpeedLikePolicy(World world, const File& file) : DeepSpeedLikePolicy(std::move(world), file.options) {
    set_start([file](Run& run) { file.check(run); });
  }

 private:
  static detail::Sharding sharding_of(const DeepSpeedOptions& options);
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/detail/zero/deepspeed_policy_impl.hpp"
#endif
