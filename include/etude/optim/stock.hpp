// LibTorch's own optimizers, and those written on torch::optim::Optimizer, in the Optim slot.
#pragma once

#include <torch/optim/lbfgs.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "etude/core/optimizer.hpp"
#include "etude/optim/detail/stock_state.hpp"

namespace etude {

/// Drives a `torch::optim` optimizer; `stock` makes one. Unlike the fused optimizers, it waits for each update's
/// decision.
class StockOptimizer {
 public:
  /// Builds the optimizer once the parameters are on their device.
  template <class Optim>
  explicit StockOptimizer(std::function<std::unique_ptr<Optim>(std::vector<at::Tensor>)> factory)
      : factory_(std::move(factory)),
        save_(detail::stock_state<Optim>),
        load_(detail::restore_stock<Optim>),
        elementwise_(detail::is_elementwise<Optim>()),
        needs_closure_(std::derived_from<Optim, torch::optim::LBFGS>) {}

  /// Starts afresh on these parameters.
  void bind(const NamedTensors& parameters) {
    parameters_ = parameters;
    std::vector<at::Tensor> tensors;
    for (const auto& [name, tensor] : parameters) {
      tensors.push_back(tensor);
    }
    optimizer_ = factory_(std::move(tensors));
    rates_.clear();
    for (auto& group : optimizer_->param_groups()) {
      try {
        rates_.push_back(group.options().get_lr());
      } catch (const c10::Error&) {
        throw Error("this optimizer has no learning rate to schedule: override get_lr and set_lr in its options");
      }
    }
  }

  /// The learning rate that each of the optimizer's groups was built with.
  std::vector<double> base_rates() const { return rates_; }

  /// Applies one update.
  void step(const OptimizerStep& step) {
    if (step.skip.item<float>() != 0) {
      return;
    }
    for (std::size_t group = 0; group < rates_.size(); ++group) {
      optimizer_->param_groups()[group].options().set_lr(step.rates[group]);
    }
    if (needs_closure_) {
      optimizer_->step([&] {
        const Objective objective = step.closure();
        for (std::size_t i = 0; i < parameters_.size(); ++i) {
          const at::Tensor& grad = objective.grads[i];
          parameters_[i].second.mutable_grad() = grad.defined() ? grad.contiguous() : grad;
        }
        return at::scalar_tensor(objective.loss, at::kDouble);
      });
      return;
    }
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      const at::Tensor& grad = step.grads[i];
      parameters_[i].second.mutable_grad() = grad.defined() ? grad.div_(step.grad_scale) : grad;
    }
    optimizer_->step();
  }

  /// True for LibTorch's element-wise optimizers, and for a type with `static bool elementwise()` that says so.
  bool elementwise() const { return elementwise_; }

  /// True for L-BFGS.
  bool needs_closure() const { return needs_closure_; }

  /// The optimizer's state, for a checkpoint.
  State save_state() const { return save_(*optimizer_, parameters_); }
  /// Restores the state that `save_state` gave.
  void load_state(const State& state) { load_(*optimizer_, parameters_, state); }

 private:
  std::function<std::unique_ptr<torch::optim::Optimizer>(std::vector<at::Tensor>)> factory_;
  State (*save_)(torch::optim::Optimizer&, const NamedTensors&);
  void (*load_)(torch::optim::Optimizer&, const NamedTensors&, const State&);
  bool elementwise_;
  bool needs_closure_;
  NamedTensors parameters_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::vector<double> rates_;
};

/// `stock<torch::optim::RMSprop>(torch::optim::RMSpropOptions(1e-3))` builds that optimizer from the model's parameters
/// and the given arguments when a run starts.
template <class Optim, class... Args>
StockOptimizer stock(const Args&... args) {
  static_assert(std::derived_from<Optim, torch::optim::Optimizer>,
                "etude: stock<> takes an optimizer derived from torch::optim::Optimizer; pass etude's own as they are");
  return StockOptimizer(std::function([args...](std::vector<at::Tensor> parameters) {
    return std::make_unique<Optim>(std::move(parameters), args...);
  }));
}

}  // namespace etude
