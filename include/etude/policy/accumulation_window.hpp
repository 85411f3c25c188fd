// What a strategy sums over the ranks, beside the gradients.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

namespace etude {

/// The sums over the micro-batches of one update: one rank's, or those of all ranks.
struct AccumulationWindow {
  /// Why the update is given up, such as a lack of memory; empty if it is not.
  std::string cancelled{};
  /// The number of the update's micro-batches.
  std::int64_t batches = 0;
  /// The most batches that one rank took.
  std::int64_t max_local_batches = 0;
  /// The sums of the batches' weights and of weight x loss, in a unit that all ranks share: fp64 scalars on the device.
  /// They are undefined if no batch had a backward pass. The trainer divides the gradients by all ranks' `weight`.
  /// With loss terms, each batch's loss is its share of the whole already: `weight` is then 1 on each rank that had a
  /// backward pass, and the gradients are not divided by it.
  at::Tensor weight{};
  /// The sum of each batch's loss times its weight.
  at::Tensor losses{};
};

}  // namespace etude
