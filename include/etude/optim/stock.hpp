// LibTorch's own optimizers, and those written on torch::optim::Optimizer, in the Optim slot.
#pragma once

#include <torch/optim/lbfgs.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "etude/core/error.hpp"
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
  void bind(const NamedTensors& parameters);

  /// The learning rate that each of the optimizer's groups was built with.
  std::vector<double> base_rates() const { return rates_; }

  /// Applies one update.
  void step(const OptimizerStep& step);

  /// True for those of LibTorch's that are, and for a type with `static bool elementwise()` that says so.
  bool elementwise() const { return elementwise_; }

  /// True for L-BFGS.
  bool needs_closure() const { return needs_closure_; }

  /// Its state, for a checkpoint.
  State save_state() const { return save_(*optimizer_, parameters_); }
  /// Takes back what `save_state` gave.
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

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/stock_impl.hpp"
#endif
