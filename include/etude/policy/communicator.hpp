// Collectives between the ranks of a job, for policies and callbacks.
#pragma once

#include <torch/types.h>

#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "etude/core/world.hpp"

namespace etude {

/// A handle on a World's ranks. In a process that is alone, each collective gives that process's own value.
///
/// All ranks must make the same collective calls in the same order, on the thread that runs `fit`. Where a rank makes
/// another call, or has thrown, died or stalled, a collective throws an Error that names that rank. Tensors may be on
/// any device. On a GPU, a collective on a tensor that is there is only queued, like any other operator.
class Communicator {
 public:
  /// How `all_reduce` combines the ranks' values.
  enum class Op : std::uint8_t {
    sum,  ///< the ranks' sum
    max,  ///< their largest value
  };

  /// What this rank has sent since it joined.
  struct Traffic {
    /// Collectives on tensors.
    std::int64_t collectives = 0;
    /// The bytes that were put into those collectives.
    std::int64_t bytes = 0;
    /// Small exchanges between the hosts.
    std::int64_t exchanges = 0;
  };

  /// Among a World's ranks. With one rank, each collective returns at once.
  explicit Communicator(World world) : world_(std::move(world)) {}

  /// The World whose ranks take part.
  const World& world() const { return world_; }
  /// This process's number, from 0.
  int rank() const { return world_.rank(); }
  /// The number of ranks.
  int size() const { return world_.size(); }
  /// What this rank has sent so far.
  Traffic traffic() const;

  /// Collective. Replaces the tensor's values by their sum or maximum over the ranks.
  void all_reduce(const at::Tensor& tensor, Op op = Op::sum) const;
  /// Collective. Replaces the tensor's values by rank `from`'s. Throws InputError if there is no such
  /// rank.
  void broadcast(const at::Tensor& tensor, int from = 0) const;
  /// Collective. Every rank's tensor, stacked in the order of the ranks.
  at::Tensor all_gather(const at::Tensor& tensor) const;

  // The last argument of the next four is etude's own: ranks whose topics differ are out of step.

  /// Collective. Every rank's value, in the order of the ranks.
  std::vector<nlohmann::json> all_gather_object(nlohmann::json own, detail::Topic topic = detail::Topic::user) const;
  /// Collective. Rank 0's value.
  nlohmann::json broadcast_object(nlohmann::json own, detail::Topic topic = detail::Topic::user) const;
  /// Collective. Whether `own` is true on all ranks.
  bool all_reduce_and(bool own, detail::Topic topic = detail::Topic::user) const;
  /// Collective. Returns once all ranks have called it.
  void barrier(detail::Topic topic = detail::Topic::user) const;

 private:
  World world_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/policy/detail/communicator_impl.hpp"
#endif
