// How a parallel policy holds a run's weights and gradients.
#pragma once

#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/gradient_mask.hpp"
#include "etude/core/module_view.hpp"
#include "etude/core/state.hpp"

namespace etude::detail {

/// The sums over the batches of one update.
struct Window {
  /// Why the update is given up; empty if it is not.
  std::string cancelled{};
  std::int64_t batches = 0;
  /// The most batches that one rank took.
  std::int64_t turns = 0;
  /// Of the weights, and of weight x loss, both over the reference weight: fp64 scalars on the device. They are
  /// undefined if no batch had a backward pass.
  at::Tensor weight{};
  at::Tensor losses{};
};

/// What an engine asks of the rest of the trainer, and offers it.
struct EngineTraits {
  /// Whether the optimizer gets flat slices, and so has to be element-wise.
  bool flat = false;
  /// How many ranks, from rank 0, hold slices of their own.
  int shards = 1;
  /// The autocast that forward has to run under, for weights that are in 16 bits.
  std::optional<at::ScalarType> autocast{};
  /// End an epoch when any rank's data does, instead of when all ranks' has.
  bool stop_with_shortest = false;
  bool share_buffers_each_update = false;
  /// Whether weights are gathered as operators name them, and freed in between.
  bool weights_move = false;
  /// What to tell the user at the start.
  std::string description{};
};

/// Stands between backward and the optimizer for the length of a run. This one serves a single device; a parallel
/// policy's overrides it. The calls marked "together" are made by all ranks, in the same order.
class Engine {
 public:
  Engine(ModuleView module, at::Device device) : Engine(module.parameters()) { module.to(device); }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() { Engine::drop_gradients(); }

  virtual EngineTraits traits() const { return {}; }

  /// The tensors that the optimizer steps, one for each of the module's parameters.
  virtual const NamedTensors& parameters() const { return weights_; }
  /// Which part of its parameter such a tensor is, unless it is the parameter itself.
  virtual std::optional<Slice> slice(std::size_t /*index*/) const { return std::nullopt; }
  /// Brings the module's weights up to date after those tensors have changed. Together.
  virtual void refresh_weights() {}

  /// Accumulates the gradient of `loss` x `factor`, unless the boolean scalar `keep` is defined and false. `last` says
  /// that this rank has no further batch in the window.
  virtual void backward(const at::Tensor& loss, const at::Tensor& factor, const at::Tensor& keep, bool /*last*/) {
    accumulate_if(keep, weights_, [&] { loss.backward(factor); });
  }

  /// Takes this rank's sums, and gives those of all ranks. Together.
  virtual Window close(Window own) { return own; }

  /// The window's summed gradients, one for each of `parameters()`: dense and with its strides, or undefined where it
  /// was not used.
  virtual std::span<const at::Tensor> gradients() {
    for (std::size_t i = 0; i < grads_.size(); ++i) {
      const at::Tensor& weight = weights_[i].second;
      grads_[i] = weight.grad();
      // The fused kernels walk memory without looking at strides.
      if (grads_[i].defined() && (grads_[i].is_sparse() || grads_[i].strides() != weight.strides())) {
        grads_[i] = at::empty_strided(weight.sizes(), weight.strides(), weight.options()).copy_(grads_[i].to_dense());
      }
    }
    return grads_;
  }

  /// Turns the p-norms of this rank's slices into those of the whole gradients. Together.
  virtual at::Tensor whole_norms(at::Tensor norms, double /*p*/) { return norms; }

  /// Frees the gradients that autograd has made, so that the next backward can hand over its own without a copy.
  virtual void drop_gradients() {
    for (std::size_t i = 0; i < grads_.size(); ++i) {
      weights_[i].second.mutable_grad().reset();
      grads_[i].reset();
    }
  }

  /// Gives every rank the buffers of rank `from`. Together.
  virtual void share_buffers(int /*from*/) {}

  /// Where this rank stood when a failure stopped it; and, given that of all ranks, completes what some have begun.
  virtual nlohmann::json standing() const { return {}; }
  virtual void catch_up(const std::vector<nlohmann::json>& /*standings*/) {}

  /// Makes the module an ordinary one again, with whole weights. Together.
  virtual void finish() {}

 protected:
  explicit Engine(NamedTensors weights) : weights_(std::move(weights)), grads_(weights_.size()) {
    Engine::drop_gradients();
  }

  /// The module's own parameters.
  const NamedTensors& weights() const { return weights_; }

 private:
  NamedTensors weights_;
  std::vector<at::Tensor> grads_;
};

}  // namespace etude::detail
