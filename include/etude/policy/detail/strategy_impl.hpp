// The definitions for etude/policy/strategy.hpp.
#pragma once

#include <utility>

#include "etude/core/detail/gradient_mask.hpp"
#include "etude/policy/detail/module_sync.hpp"
#include "etude/policy/detail/window_report.hpp"
#include "etude/policy/strategy.hpp"

namespace etude {

ETUDE_INLINE Strategy::Strategy(ModuleView module, const World& world, LeaveInPlace /*tag*/)
    : module_(std::move(module)), communicator_(world), weights_(module_.parameters()), grads_(weights_.size()) {
  Strategy::zero_grad();
}

ETUDE_INLINE Strategy::Strategy(ModuleView module, const World& world)
    : Strategy(std::move(module), world, LeaveInPlace{}) {
  module_.to(world.device());
  communicator_.barrier(detail::Topic::start);
  detail::broadcast_tensors(weights_, 0, world);
  Strategy::synchronize(0);
}

ETUDE_INLINE void Strategy::backward(const BackwardPass& pass) {
  detail::accumulate_if(pass.keep, weights_, [&] { pass.loss.backward(pass.factor); });
}

ETUDE_INLINE AccumulationWindow Strategy::all_reduce(const AccumulationWindow& own) {
  std::vector<bool> used(weights_.size());
  for (std::size_t i = 0; i < used.size(); ++i) {
    used[i] = weights_[i].second.grad().defined();
  }
  AccumulationWindow all = own;
  if (communicator_.size() > 1) {
    const auto reports = communicator_.all_gather_object(detail::window_report(own, used), detail::Topic::window);
    all = detail::all_reduce_window(own, reports, communicator_.world());
    used = detail::used_by_any(reports, used.size());
  }
  if (!all.cancelled.empty() || !all.weight.defined()) {
    return all;
  }
  for (std::size_t i = 0; i < grads_.size(); ++i) {
    const at::Tensor& weight = weights_[i].second;
    at::Tensor& grad = grads_[i] = weight.grad();
    // The fused kernels walk memory without looking at strides.
    if (used[i] && (!grad.defined() || grad.is_sparse() || grad.strides() != weight.strides())) {
      const at::Tensor dense = at::empty_strided(weight.sizes(), weight.strides(), weight.options());
      grad = grad.defined() ? dense.copy_(grad.to_dense()) : dense.zero_();
    }
  }
  all_reduce_gradients(grads_, own, all);
  return all;
}

ETUDE_INLINE void Strategy::all_reduce_gradients(std::span<const at::Tensor> gradients,
                                                 const AccumulationWindow& /*own*/, const AccumulationWindow& /*all*/) {
  for (std::size_t i = 0; i < gradients.size() && communicator_.size() > 1; ++i) {
    if (gradients[i].defined()) {
      communicator_.all_reduce(gradients[i]);
    }
  }
}

ETUDE_INLINE void Strategy::zero_grad() {
  // With no gradient there, the next backward hands over its own without a copy.
  for (std::size_t i = 0; i < grads_.size(); ++i) {
    weights_[i].second.mutable_grad().reset();
    grads_[i].reset();
  }
}

ETUDE_INLINE void Strategy::synchronize(int lead_rank) {
  if (communicator_.size() > 1) {
    detail::broadcast_buffers(module_.buffers(), lead_rank, communicator_);
  }
}

}  // namespace etude
