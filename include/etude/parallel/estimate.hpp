// How much memory a model's state takes on each rank.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iomanip>
#include <string>
#include <vector>

#include "etude/core/module_view.hpp"
#include "etude/parallel/sharding.hpp"

namespace etude {

/// Bytes on each rank. Activations, buffers and a checkpoint's copy come on top.
struct MemoryEstimate {
  /// On the device for the whole run: the weights, with their master copy.
  std::int64_t weights = 0;
  /// The gradients, also for the whole run.
  std::int64_t gradients = 0;
  /// The optimizer's state, also for the whole run.
  std::int64_t optimizer = 0;
  /// On the device at the peak of backward only: the units that are gathered or are being reduced.
  std::int64_t transient = 0;
  /// Offloaded to the host.
  std::int64_t host = 0;

  /// What the device holds between updates.
  std::int64_t steady() const { return weights + gradients + optimizer; }
};

namespace detail {

MemoryEstimate estimate(const ModuleView& module, const Sharding& sharding, int ranks, int slots = 2);

std::string describe(const MemoryEstimate& memory, const Sharding& sharding);

}  // namespace detail
}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/parallel/detail/estimate_impl.hpp"
#endif
