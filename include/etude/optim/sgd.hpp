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
  explicit Sgd(const SgdOptions& options);
  /// Lets a schedule set its momentum, and gives whether it can.
  bool accept_momentum();

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  void undo_first_dampening(const detail::FusedList& list, const OptimizerStep& step, double decay,
                            double momentum) const;

  SgdOptions options_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/sgd_impl.hpp"
#endif
