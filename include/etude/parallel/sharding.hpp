// What the parallel policies ask of their one strategy.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/core/state.hpp"

namespace etude {

/// What happens when ranks have different numbers of batches.
enum class Uneven : std::uint8_t {
  train_on_all,        ///< a rank that has run out takes part with zeros
  stop_with_shortest,  ///< the epoch ends there, and what the others have left is counted as dropped
};

/// The parts of a model whose weights are gathered and freed as one. A parameter belongs to the innermost chosen module
/// that holds it. Those in none are grouped by size.
struct UnitOptions {
  /// Modules by name, in which `*` stands for one level: "encoder.layers.*".
  std::vector<std::string> names{};
  /// Modules by the name of their type, without a namespace or "Impl": "ConformerBlock".
  std::vector<std::string> types{};
  /// By size, a unit is the largest module, or run of neighbouring modules, that has at most this many parameters.
  /// 0 takes a sixteenth of the model, but from 1 to 64 million.
  std::int64_t max_parameters = 0;
};

namespace detail {

struct Sharding {
  /// ZeRO's: from 1 the optimizer's state is sharded, from 2 the gradients, and at 3 the weights.
  int stage = 0;
  /// Ranks that share one copy; 0 is all of them.
  int group_size = 0;
  double bucket_bytes = 25e6;
  at::ScalarType reduce_dtype = at::kFloat;
  at::ScalarType working_dtype = at::kFloat;
  bool offload_optimizer = false;
  bool offload_weights = false;
  bool overlap = true;
  UnitOptions units{};
  /// At stage 3, parameters with fewer elements stay whole.
  std::int64_t persistent_below = 0;
  bool prefetch = true;
  Uneven uneven = Uneven::train_on_all;
  bool share_buffers_each_update = false;
  /// For validation alone: every parameter counts as frozen.
  bool forward_only = false;

  int shards(int ranks) const;

  /// Whether the optimizer steps slices of flat copies, instead of the user's own tensors.
  bool flattens() const { return stage > 0 || working_dtype != at::kFloat || offload_optimizer; }

  Facts facts() const;
};

void require_float_dtype(const std::string& name, at::ScalarType dtype);

}  // namespace detail
}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/parallel/detail/sharding_impl.hpp"
#endif
