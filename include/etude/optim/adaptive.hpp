// Optimizers that scale each element's step by the size of its past gradients.
#pragma once

#include <array>
#include <cmath>

#include "etude/core/optimizer.hpp"
#include "etude/optim/detail/unfused.hpp"
#include "etude/optim/groups.hpp"

namespace etude {

/// The options of `torch.optim.Adadelta`, with its defaults.
struct AdadeltaOptions {
  /// The learning rate, before scheduling.
  double lr = 1;
  /// The share of the running averages that each update keeps.
  double rho = 0.9;
  /// Keeps the divisor from 0.
  double eps = 1e-6;
  /// The weight decay, applied as in PyTorch's optimizer of this name.
  double weight_decay = 0;
  /// Parameters that take another rate or weight decay.
  std::vector<ParamGroup> groups{};
};

/// Zeiler, 2012.
class Adadelta : public detail::UnfusedOptimizer {
 public:
  Adadelta() : Adadelta(AdadeltaOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit Adadelta(const AdadeltaOptions& o);

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  AdadeltaOptions options_;
};

/// The options of `torch.optim.Adagrad`, with its defaults.
struct AdagradOptions {
  /// The learning rate, before scheduling.
  double lr = 1e-2;
  /// The rate is divided by 1 + this times the number of earlier steps.
  double lr_decay = 0;
  /// The weight decay, applied as in PyTorch's optimizer of this name.
  double weight_decay = 0;
  /// What the sums of squared gradients start from.
  double initial_accumulator_value = 0;
  /// Keeps the divisor from 0.
  double eps = 1e-10;
  /// Parameters that take another rate or weight decay.
  std::vector<ParamGroup> groups{};
};

/// Duchi et al., 2011.
class Adagrad : public detail::UnfusedOptimizer {
 public:
  Adagrad() : Adagrad(AdagradOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit Adagrad(const AdagradOptions& o);

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  AdagradOptions options_;
};

/// The options of `torch.optim.Adamax`, with its defaults.
struct AdamaxOptions {
  /// The learning rate, before scheduling.
  double lr = 2e-3;
  /// The shares of the first and the second moment that each update keeps.
  std::array<double, 2> betas = {0.9, 0.999};
  /// Keeps the divisor from 0.
  double eps = 1e-8;
  /// The weight decay, applied as in PyTorch's optimizer of this name.
  double weight_decay = 0;
  /// Parameters that take another rate or weight decay.
  std::vector<ParamGroup> groups{};
};

/// Adam with the infinity norm (Kingma and Ba, 2015).
class Adamax : public detail::UnfusedOptimizer {
 public:
  Adamax() : Adamax(AdamaxOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit Adamax(const AdamaxOptions& o);

  /// Lets a schedule set its momentum, and gives whether it can.
  static bool accept_momentum() { return true; }

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  AdamaxOptions options_;
};

/// The options of FunASR's `fairseq_adam`, with its defaults.
struct FairseqAdamOptions {
  /// The learning rate, before scheduling.
  double lr = 1e-3;
  /// Adam's `betas`.
  std::array<double, 2> adam_betas = {0.9, 0.999};
  /// Adam's `eps`.
  double adam_eps = 1e-8;
  /// The weight decay, applied as in PyTorch's optimizer of this name.
  double weight_decay = 0;
  /// Divide by the largest second moment so far.
  bool amsgrad = false;
  /// Parameters that take another rate or weight decay.
  std::vector<ParamGroup> groups{};
};

/// AdamW, except that `adam_eps` is added before the bias is corrected.
class FairseqAdam : public detail::UnfusedOptimizer {
 public:
  FairseqAdam() : FairseqAdam(FairseqAdamOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit FairseqAdam(const FairseqAdamOptions& o);

  /// Lets a schedule set its momentum, and gives whether it can.
  static bool accept_momentum() { return true; }

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  FairseqAdamOptions options_;
};

/// The options of `torch.optim.RMSprop`, with its defaults.
struct RmspropOptions {
  /// The learning rate, before scheduling.
  double lr = 1e-2;
  /// The share of the mean squared gradient that each update keeps.
  double alpha = 0.99;
  /// Keeps the divisor from 0.
  double eps = 1e-8;
  /// The weight decay, applied as in PyTorch's optimizer of this name.
  double weight_decay = 0;
  /// The share of the last direction that each update keeps.
  double momentum = 0;
  /// Divide by the gradient's standard deviation, instead of its root mean square.
  bool centered = false;
  /// Parameters that take another rate or weight decay.
  std::vector<ParamGroup> groups{};
};

/// Tieleman and Hinton, 2012.
class Rmsprop : public detail::UnfusedOptimizer {
 public:
  Rmsprop() : Rmsprop(RmspropOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit Rmsprop(const RmspropOptions& o);
  /// Lets a schedule set its momentum, and gives whether it can.
  bool accept_momentum();

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  RmspropOptions options_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/adaptive_impl.hpp"
#endif
