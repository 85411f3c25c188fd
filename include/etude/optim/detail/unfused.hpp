// What the optimizers share that LibTorch has no fused kernel for.
#pragma once

#include "etude/optim/detail/fused.hpp"

namespace etude::detail {

/// One parameter's part in an update.
struct ParameterStep {
  const at::Tensor& weight;
  /// The true gradient, which the rule may overwrite.
  at::Tensor grad;
  std::vector<at::Tensor> slots;
  /// How many steps the parameter has had, with this one.
  double count;
  double rate;
  double decay;
  std::size_t group;

  /// The gradient with the weight decay added.
  const at::Tensor& decayed() const { return decay != 0 ? grad.add_(weight, decay) : grad; }
};

/// Like a stock optimizer, it waits for each update's decision.
class UnfusedOptimizer : public FusedOptimizer {
 protected:
  using FusedOptimizer::FusedOptimizer;

  void for_each_parameter(const OptimizerStep& step, const std::function<void(const ParameterStep&)>& rule) {
    if (step.skip.item<float>() != 0) {
      return;
    }
    run(step, [&](const FusedList& list, double rate, double decay) {
      const at::Tensor counts = at::stack(list.steps).cpu();
      for (std::size_t i = 0; i < list.weights.size(); ++i) {
        std::vector<at::Tensor> slots(list.slots.size());
        std::ranges::transform(list.slots, slots.begin(), [&](const auto& slot) { return slot[i]; });
        rule({list.weights[i], list.grads[i].div_(step.grad_scale), std::move(slots), counts.data_ptr<float>()[i], rate,
              decay, list.group});
      }
    });
  }
};

}  // namespace etude::detail
