// Averaged stochastic gradient descent.
#pragma once

#include <cmath>

#include "etude/core/optimizer.hpp"
#include "etude/optim/detail/unfused.hpp"
#include "etude/optim/groups.hpp"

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
  explicit Asgd(const AsgdOptions& o);

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  AsgdOptions options_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/asgd_impl.hpp"
#endif
