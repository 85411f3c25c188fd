// The face that the parallel policies have in common.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "etude/core/policy.hpp"
#include "etude/parallel/rank_engine.hpp"

namespace etude {
namespace detail {

/// From the fields that all their options have.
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

}  // namespace detail

/// A DdpPolicy, DeepSpeedLikePolicy or FsdpPolicy, chosen at run time. Each converts to this and loses nothing.
class AnyParallelPolicy {
 public:
  using category = ParallelCategory;

  const World& world() const { return world_; }

  /// The memory that each of `ranks` ranks would need for this model's state, without running anything.
  /// `optimizer_slots` is the number of tensors that the optimizer keeps for each parameter: 2 for Adam.
  template <class Module>
  MemoryEstimate estimate_memory(const Module& module, int ranks, int optimizer_slots = 2) const {
    detail::require_option(ranks >= 1, "the number of ranks", ranks, "at least 1");
    return detail::estimate(ModuleView(module), sharding_, ranks, optimizer_slots);
  }

  /// Takes the module over for the length of one call to `fit`.
  template <class RankEngine = detail::RankEngine<>>
  std::unique_ptr<detail::Engine> make_engine(const ModuleView& module) const {
    if (world_.size() == 1 && !sharding_.flattens()) {
      return std::make_unique<detail::Engine>(module, world_.device());
    }
    return std::make_unique<RankEngine>(module, world_, sharding_);
  }

  /// The same for one call to `validate`. It gives null where the module only has to be moved to the device.
  template <class RankEngine = detail::RankEngine<>>
  std::unique_ptr<detail::Engine> make_validation_engine(const ModuleView& module) const {
    const detail::Fabric* fabric = detail::fabric_of(world_);
    const auto sharded = [](const auto& entry) { return detail::Interception::is_marked(entry.second); };
    // A callback may validate during `fit`, whose engine then has the ranks, and perhaps this module.
    const bool in_fit =
        (fabric != nullptr && fabric->has_service()) || std::ranges::any_of(module.parameters(), sharded);
    if (sharding_.stage < 3 || in_fit || (world_.size() == 1 && !sharding_.offload_weights)) {
      return nullptr;
    }
    detail::Sharding sharding = sharding_;
    sharding.forward_only = true;
    sharding.working_dtype = at::kFloat;
    return std::make_unique<RankEngine>(module, world_, sharding);
  }

  void on_fit_begin(Run& run) const { start_(run); }

 protected:
  AnyParallelPolicy(World world, detail::Sharding sharding)
      : world_(std::move(world)), sharding_(std::move(sharding)) {}

  void set_start(std::function<void(Run&)> start) { start_ = std::move(start); }

 private:
  World world_;
  detail::Sharding sharding_;
  std::function<void(Run&)> start_ = [](Run&) {};
};

}  // namespace etude
