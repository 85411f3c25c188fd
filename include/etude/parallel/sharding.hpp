// The settings and the results that the parallel policies have in common.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace etude {

/// What happens when ranks have different numbers of batches.
enum class Uneven : std::uint8_t {
  train_on_all,        ///< a rank that has run out takes part with zeros
  stop_with_shortest,  ///< the epoch ends there, and the other ranks' remaining batches count as dropped
};

/// The parts of a model whose weights are gathered and freed as one. A parameter belongs to the innermost chosen module
/// that holds it. The other parameters are grouped by size.
struct UnitOptions {
  /// Modules by name, in which `*` stands for one level: "encoder.layers.*".
  std::vector<std::string> names{};
  /// Modules by the name of their type, without a namespace or "Impl": "ConformerBlock".
  std::vector<std::string> types{};
  /// By size, a unit is the largest module, or run of neighbouring modules, that has at most this many parameters.
  /// 0 takes a sixteenth of the model, but from 1 to 64 million.
  std::int64_t max_parameters = 0;
};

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

  /// The bytes on the device between updates.
  std::int64_t steady() const { return weights + gradients + optimizer; }
};

}  // namespace etude
