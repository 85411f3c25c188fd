// The definitions for etude/optim/sgd.hpp.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "etude/core/version.hpp"
#include "etude/optim/detail/fused.hpp"
#include "etude/optim/sgd.hpp"

namespace etude {

ETUDE_INLINE Sgd::Sgd(const SgdOptions& options)
    : FusedOptimizer(options.momentum == 0 ? "Sgd" : "Sgd with momentum",
                     {options.lr, options.weight_decay, options.groups},
                     std::vector<std::string>(options.momentum == 0 ? 0 : 1, "momentum_buffer")),
      options_(options) {
  detail::require_non_negative("momentum", options.momentum);
  detail::require_option(options.dampening >= 0 && options.dampening <= 1, "dampening", options.dampening,
                         "from 0 to 1");
  detail::require_option(!options.nesterov || (options.momentum > 0 && options.dampening == 0), "nesterov", "on",
                         "off, unless momentum is positive and dampening is 0");
}

ETUDE_INLINE bool Sgd::accept_momentum() {
  add_momentum_buffer();
  return true;
}

ETUDE_INLINE void Sgd::step(const OptimizerStep& step) {
  run(step, [&](const detail::FusedList& list, double rate, double decay) {
    const double momentum = step.momentum_or(list.group, options_.momentum);
    const at::TensorList buffers = momentum == 0 ? at::TensorList() : at::TensorList(list.slots[0]);
    if (momentum != 0 && options_.dampening != 0) {
      undo_first_dampening(list, step, decay, momentum);
    }
    at::_fused_sgd_(list.weights, list.grads, buffers, decay, momentum, rate, options_.dampening, options_.nesterov,
                    /*maximize=*/false, /*is_first_step=*/false, step.grad_scale, step.skip);
  });
}

// PyTorch does not dampen a parameter's first gradient. Only the device knows which step is the first to be applied,
// so on that step the buffer is given what the kernel is about to take away.
ETUDE_INLINE void Sgd::undo_first_dampening(const detail::FusedList& list, const OptimizerStep& step, double decay,
                                            double momentum) const {
  for (std::size_t i = 0; i < list.weights.size(); ++i) {
    const at::Tensor& buffer = list.slots[0][i];
    const at::Tensor gradient = (list.grads[i] / step.grad_scale).add_(list.weights[i], decay);
    const at::Tensor first = list.steps[i].eq(1) & step.skip.eq(0);
    buffer.copy_(at::where(first, gradient * (options_.dampening / momentum), buffer));
  }
}

}  // namespace etude
