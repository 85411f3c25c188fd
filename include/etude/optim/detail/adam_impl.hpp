// The definitions for etude/optim/adam.hpp.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "etude/core/version.hpp"
#include "etude/optim/adam.hpp"
#include "etude/optim/detail/fused.hpp"

namespace etude {

namespace detail {

ETUDE_INLINE void FusedAdam::step(const OptimizerStep& step) {
  run(step, [&](const FusedList& list, double rate, double decay) {
    const at::TensorList maxima = amsgrad_ ? at::TensorList(list.slots[2]) : at::TensorList();
    const double beta = step.momentum_or(list.group, betas_[0]);
    if (decoupled_) {
      at::_fused_adamw_(list.weights, list.grads, list.slots[0], list.slots[1], maxima, list.steps, rate, beta,
                        betas_[1], decay, eps_, amsgrad_, /*maximize=*/false, step.grad_scale, step.skip);
    } else {
      at::_fused_adam_(list.weights, list.grads, list.slots[0], list.slots[1], maxima, list.steps, rate, beta,
                       betas_[1], decay, eps_, amsgrad_, /*maximize=*/false, step.grad_scale, step.skip);
    }
  });
}

ETUDE_INLINE std::vector<std::string> FusedAdam::slot_names(bool amsgrad) {
  std::vector<std::string> names{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  names.resize(amsgrad ? 3 : 2);
  return names;
}

}  // namespace detail

ETUDE_INLINE Adam::Adam(const AdamOptions& options) : FusedAdam(options, /*decoupled=*/false) {}

ETUDE_INLINE AdamW::AdamW(const AdamWOptions& options) : FusedAdam(options, /*decoupled=*/true) {}

}  // namespace etude
