// What the accumulator hands to the optimizer's stepper.
#pragma once

#include <cstdint>

#include "etude/loop/metrics/batch_outputs.hpp"
#include "etude/policy/strategy.hpp"

namespace etude::detail {

/// One update's micro-batches, after the all-reduce.
struct ReducedWindow {
  /// Over all ranks.
  AccumulationWindow sums;
  /// The optimizer that the update is for.
  std::int64_t optim_idx;
  /// This rank's losses and stats, for the metrics.
  BatchOutputs outputs;
  /// The unit of the sums' weight; 0 with loss terms.
  double reference_weight;

  bool has_gradients() const { return sums.cancelled.empty() && sums.weight.defined(); }
};

/// What the summed gradients have to be divided by: the window's weight, times the loss scale if there is one.
inline at::Tensor divisor_of(const AccumulationWindow& sums, const at::Tensor& loss_scale) {
  return loss_scale.defined() ? sums.weight * loss_scale : sums.weight;
}

}  // namespace etude::detail
