// Optimizers that scale each element's step by the size of its past gradients.
#pragma once

#include <array>
#include <cmath>

#include "etude/optim/detail/unfused.hpp"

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
  explicit Adadelta(const AdadeltaOptions& o)
      : UnfusedOptimizer("Adadelta", {o.lr, o.weight_decay, o.groups}, {"square_avg", "acc_delta"}), options_(o) {
    detail::require_option(o.rho >= 0 && o.rho <= 1, "rho", o.rho, "from 0 to 1");
    detail::require_non_negative("eps", o.eps);
  }

  /// Applies one update.
  void step(const OptimizerStep& step) {
    for_each_parameter(step, [&](const detail::ParameterStep& p) {
      const at::Tensor& grad = p.decayed();
      p.slots[0].lerp_(grad.square(), 1 - options_.rho);
      const at::Tensor move = ((p.slots[1] + options_.eps) / (p.slots[0] + options_.eps)).sqrt_().mul_(grad);
      p.slots[1].lerp_(move.square(), 1 - options_.rho);
      p.weight.sub_(move, p.rate);
    });
  }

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
  /// The first value of the sums of squared gradients.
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
  explicit Adagrad(const AdagradOptions& o)
      : UnfusedOptimizer("Adagrad", {o.lr, o.weight_decay, o.groups}, {"sum"}), options_(o) {
    detail::require_non_negative("lr_decay", o.lr_decay);
    detail::require_non_negative("initial_accumulator_value", o.initial_accumulator_value);
    detail::require_non_negative("eps", o.eps);
  }

  /// Applies one update.
  void step(const OptimizerStep& step) {
    for_each_parameter(step, [&](const detail::ParameterStep& p) {
      const at::Tensor& grad = p.decayed();
      if (p.count == 1) {
        p.slots[0].fill_(options_.initial_accumulator_value);
      }
      p.slots[0].addcmul_(grad, grad);
      p.weight.addcdiv_(grad, p.slots[0].sqrt().add_(options_.eps),
                        -p.rate / (1 + ((p.count - 1) * options_.lr_decay)));
    });
  }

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
  explicit Adamax(const AdamaxOptions& o)
      : UnfusedOptimizer("Adamax", {o.lr, o.weight_decay, o.groups}, {"exp_avg", "exp_inf"}), options_(o) {
    detail::require_share("one of betas", o.betas[0]);
    detail::require_share("one of betas", o.betas[1]);
    detail::require_non_negative("eps", o.eps);
  }

  /// Lets a scheduler set the momentum, and gives true.
  static bool accept_momentum() { return true; }

  /// Applies one update.
  void step(const OptimizerStep& step) {
    for_each_parameter(step, [&](const detail::ParameterStep& p) {
      const double beta = step.momentum_or(p.group, options_.betas[0]);
      const at::Tensor& grad = p.decayed();
      p.slots[0].lerp_(grad, 1 - beta);
      p.slots[1].mul_(options_.betas[1]).clamp_min_(grad.abs().add_(options_.eps));
      p.weight.addcdiv_(p.slots[0], p.slots[1], -p.rate / (1 - std::pow(beta, p.count)));
    });
  }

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
  explicit FairseqAdam(const FairseqAdamOptions& o)
      : UnfusedOptimizer(o.amsgrad ? "FairseqAdam with amsgrad" : "FairseqAdam", {o.lr, o.weight_decay, o.groups},
                         o.amsgrad ? std::vector<std::string>{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
                                   : std::vector<std::string>{"exp_avg", "exp_avg_sq"}),
        options_(o) {
    detail::require_share("one of adam_betas", o.adam_betas[0]);
    detail::require_share("one of adam_betas", o.adam_betas[1]);
    detail::require_non_negative("adam_eps", o.adam_eps);
  }

  /// Lets a scheduler set the momentum, and gives true.
  static bool accept_momentum() { return true; }

  /// Applies one update.
  void step(const OptimizerStep& step) {
    for_each_parameter(step, [&](const detail::ParameterStep& p) {
      const double first = step.momentum_or(p.group, options_.adam_betas[0]);
      const double second = options_.adam_betas[1];
      p.slots[0].lerp_(p.grad, 1 - first);
      p.slots[1].lerp_(p.grad.square(), 1 - second);
      const at::Tensor& spread = options_.amsgrad ? p.slots[2].clamp_min_(p.slots[1]) : p.slots[1];
      const double correction = std::sqrt(1 - std::pow(second, p.count)) / (1 - std::pow(first, p.count));
      p.weight.mul_(1 - (p.rate * p.decay))
          .addcdiv_(p.slots[0], spread.sqrt().add_(options_.adam_eps), -p.rate * correction);
    });
  }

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
  explicit Rmsprop(const RmspropOptions& o)
      : UnfusedOptimizer(
            o.centered ? "centered Rmsprop" : "Rmsprop", {o.lr, o.weight_decay, o.groups},
            o.centered ? std::vector<std::string>{"square_avg", "grad_avg"} : std::vector<std::string>{"square_avg"}),
        options_(o) {
    detail::require_option(o.alpha >= 0 && o.alpha <= 1, "alpha", o.alpha, "from 0 to 1");
    detail::require_non_negative("momentum", o.momentum);
    detail::require_non_negative("eps", o.eps);
    if (o.momentum > 0) {
      add_momentum_buffer();
    }
  }

  /// Lets a scheduler set the momentum, and gives true.
  bool accept_momentum() {
    add_momentum_buffer();
    return true;
  }

  /// Applies one update.
  void step(const OptimizerStep& step) {
    for_each_parameter(step, [&](const detail::ParameterStep& p) {
      const at::Tensor& grad = p.decayed();
      at::Tensor spread = p.slots[0].lerp_(grad.square(), 1 - options_.alpha);
      if (options_.centered) {
        spread = spread - p.slots[1].lerp_(grad, 1 - options_.alpha).square();
      }
      at::Tensor move = grad.div_(spread.sqrt().add_(options_.eps));
      if (const double momentum = step.momentum_or(p.group, options_.momentum); momentum > 0) {
        move = p.slots.back().mul_(momentum).add_(move);
      }
      p.weight.sub_(move, p.rate);
    });
  }

 private:
  RmspropOptions options_;
};

}  // namespace etude
