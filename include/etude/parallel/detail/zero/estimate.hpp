// How much memory a model's state takes on each rank.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <string>

#include "etude/parallel/detail/zero/unit_plan.hpp"

namespace etude::detail {

inline void add_unit(MemoryEstimate& total, const UnitPlan& plan, const Sharding& sharding, int shards, int slots) {
  const auto master = static_cast<std::int64_t>(plan.length * at::elementSize(plan.master));
  const auto working = static_cast<std::int64_t>(plan.length * at::elementSize(plan.working));
  const bool offloaded = plan.trainable ? sharding.offload_optimizer : sharding.offload_weights;
  if (!plan.on_demand) {
    total.weights += working;
  } else if (offloaded && !sharding.offload_weights) {
    total.weights += working / shards;
  }
  if (plan.on_demand || offloaded || plan.working != plan.master) {
    (offloaded ? total.host : total.weights) += master / shards;
  }
  if (plan.trainable) {
    total.gradients += master / (sharding.stage >= 2 ? shards : 1);
    total.host += offloaded ? master / shards : 0;
    (offloaded ? total.host : total.optimizer) += slots * master / shards;
  }
  // Three units' weights; and the gradients that autograd makes for one, the buffer they go into, and one in flight.
  const std::int64_t grads = working + (sharding.stage >= 2 ? 2 * master : 0);
  total.transient = std::max(total.transient, (plan.on_demand ? 3 * working : 0) + (plan.trainable ? grads : 0));
}

inline MemoryEstimate estimate(const ModuleView& module, const Sharding& sharding, int ranks, int slots = 2) {
  const int shards = sharding.shards(ranks);
  NamedTensors unplanned = module.parameters();
  MemoryEstimate total;
  for (const UnitPlan& plan : plan_units(module, sharding, shards)) {
    add_unit(total, plan, sharding, shards, slots);
    for (const std::size_t index : plan.indices) {
      unplanned[index].second.reset();
    }
  }
  for (const auto& [name, weight] : unplanned) {
    total.weights += weight.defined() ? weight.numel() * weight.element_size() : 0;
  }
  return total;
}

inline std::string describe(const MemoryEstimate& memory, const Sharding& sharding) {
  const auto mb = [](std::int64_t bytes) {
    return concat(&std::fixed, std::setprecision(1), static_cast<double>(bytes) / 1e6, " MB");
  };
  return concat("at stage ", sharding.stage, " each rank holds ", mb(memory.steady()), " of model state (weights ",
                mb(memory.weights), ", gradients ", mb(memory.gradients), ", Adam's state ", mb(memory.optimizer),
                "), and up to ", mb(memory.transient), " more in backward",
                memory.host > 0 ? "; " + mb(memory.host) + " are offloaded to the host" : "");
}

}  // namespace etude::detail
