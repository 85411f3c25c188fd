// Stochastic gradient descent on LibTorch's fused kernel.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "etude/optim/detail/fused.hpp"

namespace etude {

/// The options of `torch.optim.SGD`.
struct SgdOptions {
  /// The learning rate, before scheduling.
  double lr = 0.1;
  /// The share of the last direction that each update keeps.
  double momentum = 0;
  /// The gradient is multiplied by 1 minus this before it joins the momentum.
  double dampening = 0;
  /// The weight decay, applied as in PyTorch's optimizer of this name.
  double weight_decay = 0;
  /// Use Nesterov's momentum.
  bool nesterov = false;
  /// Parameters that take another rate or weight decay.
  std::vector<ParamGroup> groups{};
};

/// Stochastic gradient descent, with optional momentum.
class Sgd : public detail::FusedOptimizer {
 public:
  Sgd() : Sgd(SgdOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit Sgd(const SgdOptions& options)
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

  /// Lets a scheduler set the momentum, and gives true.
  bool accept_momentum() {
    add_momentum_buffer();
    return true;
  }

  /// Applies one update.
  void step(const OptimizerStep& step) {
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

 private:
  /// PyTorch does not dampen a parameter's first gradient. Only the device knows which step is the first to be
  /// applied, so on that step the buffer is given what the kernel is about to take away.
  void undo_first_dampening(const detail::FusedList& list, const OptimizerStep& step, double decay,
                            double momentum) const {
    for (std::size_t i = 0; i < list.weights.size(); ++i) {
      const at::Tensor& buffer = list.slots[0][i];
      const at::Tensor gradient = (list.grads[i] / step.grad_scale).add_(list.weights[i], decay);
      const at::Tensor first = list.steps[i].eq(1) & step.skip.eq(0);
      buffer.copy_(at::where(first, gradient * (options_.dampening / momentum), buffer));
    }
  }

  SgdOptions options_;
};

}  // namespace etude
