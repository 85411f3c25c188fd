// The definitions for etude/optim/stock.hpp.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "etude/optim/detail/stock_state.hpp"
#include "etude/optim/stock.hpp"

namespace etude {

ETUDE_INLINE void StockOptimizer::bind(const NamedTensors& parameters) {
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

ETUDE_INLINE void StockOptimizer::step(const OptimizerStep& step) {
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

}  // namespace etude
