// The definitions for etude/optim/adaptive.hpp.
#pragma once

#include <array>
#include <cmath>

#include "etude/core/version.hpp"
#include "etude/optim/adaptive.hpp"
#include "etude/optim/detail/unfused.hpp"

namespace etude {

ETUDE_INLINE Adadelta::Adadelta(const AdadeltaOptions& o)
    : UnfusedOptimizer("Adadelta", {o.lr, o.weight_decay, o.groups}, {"square_avg", "acc_delta"}), options_(o) {
  detail::require_option(o.rho >= 0 && o.rho <= 1, "rho", o.rho, "from 0 to 1");
  detail::require_non_negative("eps", o.eps);
}

ETUDE_INLINE void Adadelta::step(const OptimizerStep& step) {
  for_each_parameter(step, [&](const detail::ParameterStep& p) {
    const at::Tensor& grad = p.decayed();
    p.slots[0].lerp_(grad.square(), 1 - options_.rho);
    const at::Tensor move = ((p.slots[1] + options_.eps) / (p.slots[0] + options_.eps)).sqrt_().mul_(grad);
    p.slots[1].lerp_(move.square(), 1 - options_.rho);
    p.weight.sub_(move, p.rate);
  });
}

ETUDE_INLINE Adagrad::Adagrad(const AdagradOptions& o)
    : UnfusedOptimizer("Adagrad", {o.lr, o.weight_decay, o.groups}, {"sum"}), options_(o) {
  detail::require_non_negative("lr_decay", o.lr_decay);
  detail::require_non_negative("initial_accumulator_value", o.initial_accumulator_value);
  detail::require_non_negative("eps", o.eps);
}

ETUDE_INLINE void Adagrad::step(const OptimizerStep& step) {
  for_each_parameter(step, [&](const detail::ParameterStep& p) {
    const at::Tensor& grad = p.decayed();
    if (p.count == 1) {
      p.slots[0].fill_(options_.initial_accumulator_value);
    }
    p.slots[0].addcmul_(grad, grad);
    p.weight.addcdiv_(grad, p.slots[0].sqrt().add_(options_.eps), -p.rate / (1 + ((p.count - 1) * options_.lr_decay)));
  });
}

ETUDE_INLINE Adamax::Adamax(const AdamaxOptions& o)
    : UnfusedOptimizer("Adamax", {o.lr, o.weight_decay, o.groups}, {"exp_avg", "exp_inf"}), options_(o) {
  detail::require_share("one of betas", o.betas[0]);
  detail::require_share("one of betas", o.betas[1]);
  detail::require_non_negative("eps", o.eps);
}

ETUDE_INLINE void Adamax::step(const OptimizerStep& step) {
  for_each_parameter(step, [&](const detail::ParameterStep& p) {
    const double beta = step.momentum_or(p.group, options_.betas[0]);
    const at::Tensor& grad = p.decayed();
    p.slots[0].lerp_(grad, 1 - beta);
    p.slots[1].mul_(options_.betas[1]).clamp_min_(grad.abs().add_(options_.eps));
    p.weight.addcdiv_(p.slots[0], p.slots[1], -p.rate / (1 - std::pow(beta, p.count)));
  });
}

ETUDE_INLINE FairseqAdam::FairseqAdam(const FairseqAdamOptions& o)
    : UnfusedOptimizer(o.amsgrad ? "FairseqAdam with amsgrad" : "FairseqAdam", {o.lr, o.weight_decay, o.groups},
                       o.amsgrad ? std::vector<std::string>{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
                                 : std::vector<std::string>{"exp_avg", "exp_avg_sq"}),
      options_(o) {
  detail::require_share("one of adam_betas", o.adam_betas[0]);
  detail::require_share("one of adam_betas", o.adam_betas[1]);
  detail::require_non_negative("adam_eps", o.adam_eps);
}

ETUDE_INLINE void FairseqAdam::step(const OptimizerStep& step) {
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

ETUDE_INLINE Rmsprop::Rmsprop(const RmspropOptions& o)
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

ETUDE_INLINE bool Rmsprop::accept_momentum() {
  add_momentum_buffer();
  return true;
}

ETUDE_INLINE void Rmsprop::step(const OptimizerStep& step) {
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

}  // namespace etude
