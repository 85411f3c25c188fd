// The definitions for etude/parallel/rank_policy.hpp.
#pragma once

#include <algorithm>

#include "etude/parallel/detail/zero/sharded_strategy.hpp"
#include "etude/parallel/rank_policy.hpp"

namespace etude::detail {

template <class Lazy>
std::unique_ptr<Strategy> make_sharded_strategy(const ModuleView& module, const World& world, Sharding sharding,
                                                bool forward_only) {
  if (forward_only) {
    const C10dBackend* backend = c10d_backend_of(world);
    const auto sharded = [](const auto& entry) { return WeightAccessHook::is_marked(entry.second); };
    // A callback may validate during `fit`, whose strategy then has the ranks, and perhaps this module.
    const bool in_fit =
        (backend != nullptr && backend->has_service()) || std::ranges::any_of(module.parameters(), sharded);
    if (sharding.stage < 3 || in_fit || (world.size() == 1 && !sharding.offload_weights)) {
      return nullptr;
    }
    sharding.forward_only = true;
    sharding.working_dtype = at::kFloat;
  } else if (world.size() == 1 && !sharding.flattens()) {
    return std::make_unique<Strategy>(module, world);
  }
  return std::make_unique<ShardedStrategy<Lazy>>(module, world, sharding);
}

#ifdef ETUDE_COMPILED
template std::unique_ptr<Strategy> make_sharded_strategy<void>(const ModuleView&, const World&, Sharding, bool);
#endif

}  // namespace etude::detail

ETUDE_INLINE etude::MemoryEstimate etude::AnyParallelPolicy::estimate(const ModuleView& module, int ranks,
                                                                      int optimizer_slots) const {
  detail::require_option(ranks >= 1, "the number of ranks", ranks, "at least 1");
  return detail::estimate(module, sharding_, ranks, optimizer_slots);
}
