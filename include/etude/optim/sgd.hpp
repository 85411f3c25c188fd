// Stochastic gradient descent on LibTorch's fused kernel.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "etude/detail/optim/fused.hpp"

namespace etude {

/// The options of `torch.optim.SGD`.
struct SgdOptions {
  double lr = 0.1;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  std::vector<ParamGroup> groups{};
};

/// Stochastic gradient descent, with optional momentum.
class Sgd : public detail::FusedOptimizer {
 public:
  Sgd() : Sgd(SgdOptions{}) {}
  explicit Sgd(const SgdOptions& options);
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
#include "etude/detail/optim/sgd_impl.hpp"
#endif
