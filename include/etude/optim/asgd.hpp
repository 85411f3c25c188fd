// Averaged stochastic gradient descent.
#pragma once

#include <algorithm>
#include <cmath>

#include "etude/optim/detail/unfused.hpp"

namespace etude {

/// The options of `torch.optim.ASGD`, with its defaults.
struct AsgdOptions {
  /// The learning rate, before scheduling.
  double lr = 1e-2;
  /// The decay term.
  double lambd = 1e-4;
  /// The power by which the step size falls.
  double alpha = 0.75;
  /// The step at which averaging starts.
  double t0 = 1e6;
  /// The weight decay, applied as in PyTorch's optimizer of this name.
  double weight_decay = 0;
  /// Parameters that take another rate or weight decay.
  std::vector<ParamGroup> groups{};
};

/// Polyak and Juditsky, 1992. As in PyTorch, the average is the state's `<name>/ax`, and the model keeps the last
/// weights.
class Asgd : public detail::UnfusedOptimizer {
 public:
  Asgd() : Asgd(AsgdOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit Asgd(const AsgdOptions& o)
      : UnfusedOptimizer("Asgd", {o.lr, o.weight_decay, o.groups}, {"ax", "eta"}), options_(o) {
    detail::require_non_negative("lambd", o.lambd);
  }

  /// Applies one update.
  void step(const OptimizerStep& step) {
    for_each_parameter(step, [&](const detail::ParameterStep& p) {
      // A step's size is set by the step before it. It is kept for each element, so that it can be sharded.
      const at::Tensor& size = p.count == 1 ? p.slots[1].fill_(p.rate) : p.slots[1];
      p.weight.addcmul_(p.decayed().add_(p.weight, options_.lambd), size, -1);
      p.slots[0].lerp_(p.weight, 1 / std::max(1.0, p.count - 1 - options_.t0));
      size.fill_(p.rate / std::pow(1 + (options_.lambd * p.rate * p.count), options_.alpha));
    });
  }

 private:
  AsgdOptions options_;
};

}  // namespace etude
