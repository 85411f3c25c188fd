// Resilient backpropagation.
#pragma once

#include <array>

#include "etude/optim/detail/unfused.hpp"

namespace etude {

/// The options of `torch.optim.Rprop`, with its defaults.
struct RpropOptions {
  /// The learning rate, before scheduling.
  double lr = 1e-2;
  /// The factors for a step size when the gradient's sign changes, and when the sign stays.
  std::array<double, 2> etas = {0.5, 1.2};
  /// The least and the largest step size.
  std::array<double, 2> step_sizes = {1e-6, 50};
  /// Parameters that take another rate or weight decay.
  std::vector<ParamGroup> groups{};
};

/// Riedmiller and Braun, 1993. The learning rate only sets the first step's size.
class Rprop : public detail::UnfusedOptimizer {
 public:
  Rprop() : Rprop(RpropOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit Rprop(const RpropOptions& o)
      : UnfusedOptimizer("Rprop", {o.lr, 0, o.groups}, {"prev", "step_size"}), options_(o) {
    detail::require_option(o.etas[0] > 0 && o.etas[0] < 1 && o.etas[1] > 1, "etas", at::ArrayRef<double>(o.etas),
                           "one between 0 and 1, and one above 1");
  }

  /// Applies one update.
  void step(const OptimizerStep& step) {
    for_each_parameter(step, [&](const detail::ParameterStep& p) {
      const at::Tensor& size = p.count == 1 ? p.slots[1].fill_(p.rate) : p.slots[1];
      const at::Tensor agreement = p.decayed() * p.slots[0];
      size.mul_(at::ones_like(size)
                    .masked_fill_(agreement < 0, options_.etas[0])
                    .masked_fill_(agreement > 0, options_.etas[1]));
      size.clamp_(options_.step_sizes[0], options_.step_sizes[1]);
      p.slots[0].copy_(p.grad.masked_fill_(agreement < 0, 0));  // after a turn, an element rests for a step
      p.weight.addcmul_(p.grad.sign(), size, -1);
    });
  }

 private:
  RpropOptions options_;
};

}  // namespace etude
