// Resilient backpropagation.
#pragma once

#include <array>

#include "etude/core/optimizer.hpp"
#include "etude/optim/detail/unfused.hpp"
#include "etude/optim/groups.hpp"

namespace etude {

/// The options of `torch.optim.Rprop`, with its defaults.
struct RpropOptions {
  /// The learning rate, before scheduling.
  double lr = 1e-2;
  /// What a step size is multiplied by when the gradient's sign changes, and when it stays.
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
  explicit Rprop(const RpropOptions& o);

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  RpropOptions options_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/rprop_impl.hpp"
#endif
