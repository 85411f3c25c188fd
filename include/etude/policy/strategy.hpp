// What a parallel policy gives the trainer: who holds the weights and the gradients, and how the ranks combine them.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "etude/core/module_view.hpp"
#include "etude/core/state.hpp"
#include "etude/policy/accumulation_window.hpp"
#include "etude/policy/communicator.hpp"

namespace etude {

/// One micro-batch's backward pass.
struct BackwardPass {
  /// The weighted and scaled loss, to call backward on.
  at::Tensor loss{};
  /// The factor for the loss: its weight, and the loss scale.
  at::Tensor factor{};
  /// If this boolean scalar on the device is defined and false, the gradients must count as zeros, though they are NaN.
  at::Tensor keep{};
  /// Whether this rank is sure to have no further batch in the window.
  bool last = false;
};

/// What a strategy asks of the rest of the trainer.
struct StrategyTraits {
  /// Whether the optimizer gets flat slices, and so has to be element-wise.
  bool flat = false;
  /// How many ranks, from rank 0, hold slices of their own. The other ranks hold copies of those slices.
  int shards = 1;
  /// The autocast that forward has to run under, for weights that are in 16 bits.
  std::optional<at::ScalarType> autocast{};
  /// End an epoch when any rank's data does, instead of when all ranks' has.
  bool stop_with_shortest = false;
  /// Call `synchronize` after each update too.
  bool synchronize_each_update = false;
  /// Whether weights are gathered as operators use them, and freed in between.
  bool weights_move = false;
  /// A notice for the start of the run; empty for none.
  std::string description{};
  /// Whether the ranks' weights are equal after every update, and not only after `synchronize`. An edit that makes them
  /// differ is then refused at once.
  bool equal_weights = false;
  /// Give all ranks the lead rank's buffers after each update, so that no save or validation changes what a model
  /// reads.
  bool share_buffers_each_update = true;
};

/// Stands between backward and the optimizer for one call to `fit`. As it is, it trains on one device, or on several
/// ranks with a plain all-reduce after backward; a parallel policy overrides what it does otherwise.
///
/// For each update the trainer calls `backward` for each of this rank's batches, which may be none. It then calls
/// `all_reduce`, and, unless the window is cancelled or has no weight, `gradients`, `all_reduce_norms`, the optimizer
/// and `after_step`. `zero_grad` comes last. All ranks make the calls that are marked as collective, in the same order;
/// only those may use the communicator. Within its step, L-BFGS repeats `zero_grad`, `backward` and `all_reduce`.
class Strategy {
 public:
  /// Collective. Moves the module to the World's device, and gives it rank 0's weights and buffers.
  Strategy(ModuleView module, const World& world);

  Strategy(const Strategy&) = delete;
  Strategy& operator=(const Strategy&) = delete;
  virtual ~Strategy() { Strategy::zero_grad(); }

  /// The strategy's demands on the rest of the trainer.
  virtual StrategyTraits traits() const { return {}; }
  /// The tensors that the optimizer steps and a checkpoint holds, one for each of the module's parameters.
  virtual const NamedTensors& parameters() const { return weights_; }
  /// Which part of its parameter a tensor of `parameters()` is; nothing if the tensor is the parameter itself.
  virtual std::optional<FlatSlice> slice(std::size_t /*index*/) const { return std::nullopt; }

  /// Accumulates one micro-batch's gradients. After it has run out of memory, `zero_grad` is called.
  virtual void backward(const BackwardPass& pass);
  /// Collective. Takes this rank's sums and gives all ranks' sums, and calls `all_reduce_gradients`.
  virtual AccumulationWindow all_reduce(const AccumulationWindow& own);
  /// One for each of `parameters()`: dense and with its strides, or undefined where no rank has used it.
  virtual std::span<const at::Tensor> gradients() { return grads_; }
  /// Collective. From the p-norms of this rank's gradients, gives the norms that clipping and the decision to skip use.
  /// Those norms must be the same on all ranks.
  virtual at::Tensor all_reduce_norms(at::Tensor norms, double /*p*/) { return norms; }
  /// Collective. Called after the optimizer's step, also where the device has skipped the step.
  virtual void after_step() { all_gather_weights(); }
  /// Frees the gradients.
  virtual void zero_grad();

  /// Collective. Brings the module's weights up to date after `parameters()` have changed: by a step, by a resume, or
  /// by putting their moving average in or taking it out.
  virtual void all_gather_weights() {}
  /// Collective. Makes the ranks' modules equal, before a validation, a save and the end. It takes the buffers from
  /// rank `lead_rank`.
  virtual void synchronize(int lead_rank);
  /// Collective. Makes the module an ordinary one again, with whole weights. It is also called after a failure, if the
  /// ranks are still connected, and so may be called twice.
  virtual void finish() {}

  /// For a strategy that begins collectives during backward. After a failure, describes the collectives that this rank
  /// has begun.
  virtual nlohmann::json begun_collectives() const { return {}; }
  /// Takes each rank's `begun_collectives`, and begins the collectives that this rank lacks, so that no rank hangs.
  virtual void catch_up(const std::vector<nlohmann::json>& /*begun*/) {}

 protected:
  /// Chooses the constructor that leaves the module where it is, for a strategy that places it itself.
  struct LeaveInPlace {};
  /// Leaves the module where it is.
  Strategy(ModuleView module, const World& world, LeaveInPlace tag);

  /// Collective. Sums this rank's gradients over the ranks, in place. A gradient that only other ranks have is zeros
  /// here.
  virtual void all_reduce_gradients(std::span<const at::Tensor> gradients, const AccumulationWindow& own,
                                    const AccumulationWindow& all);

  /// For the calls that are marked as collective.
  const Communicator& communicator() const { return communicator_; }
  /// The module that the strategy has taken over.
  const ModuleView& module() const { return module_; }
  /// The module's own parameters.
  const NamedTensors& weights() const { return weights_; }

 private:
  ModuleView module_;
  Communicator communicator_;
  NamedTensors weights_;
  std::vector<at::Tensor> grads_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/policy/detail/strategy_impl.hpp"
#endif
