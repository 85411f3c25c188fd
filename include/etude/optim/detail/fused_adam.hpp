// The step that Adam and AdamW share.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "etude/optim/detail/fused.hpp"

namespace etude::detail {

class FusedAdam : public FusedOptimizer {
 public:
  static bool accept_momentum() { return true; }

  /// Applies one update.
  void step(const OptimizerStep& step) {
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

 protected:
  template <class Options>
  FusedAdam(const Options& options, bool decoupled)
      : FusedOptimizer(concat(decoupled ? "AdamW" : "Adam", options.amsgrad ? " with amsgrad" : ""),
                       {options.lr, options.weight_decay, options.groups}, slot_names(options.amsgrad)),
        betas_(options.betas),
        eps_(options.eps),
        amsgrad_(options.amsgrad),
        decoupled_(decoupled) {
    for (const double beta : betas_) {
      require_share("one of betas", beta);
    }
    require_non_negative("eps", eps_);
  }

 private:
  static std::vector<std::string> slot_names(bool amsgrad) {
    std::vector<std::string> names{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
    names.resize(amsgrad ? 3 : 2);
    return names;
  }

  std::array<double, 2> betas_;
  double eps_;
  bool amsgrad_;
  bool decoupled_;
};

}  // namespace etude::detail
