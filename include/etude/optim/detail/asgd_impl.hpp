// The definitions for etude/optim/asgd.hpp.
#pragma once

#include <cmath>

#include "etude/core/version.hpp"
#include "etude/optim/asgd.hpp"
#include "etude/optim/detail/unfused.hpp"

namespace etude {

ETUDE_INLINE Asgd::Asgd(const AsgdOptions& o)
    : UnfusedOptimizer("Asgd", {o.lr, o.weight_decay, o.groups}, {"ax", "eta"}), options_(o) {
  detail::require_non_negative("lambd", o.lambd);
}

ETUDE_INLINE void Asgd::step(const OptimizerStep& step) {
  for_each_parameter(step, [&](const detail::ParameterStep& p) {
    // A step's size is set by the step before it. It is kept for each element, so that it can be sharded.
    const at::Tensor& size = p.count == 1 ? p.slots[1].fill_(p.rate) : p.slots[1];
    p.weight.addcmul_(p.decayed().add_(p.weight, options_.lambd), size, -1);
    p.slots[0].lerp_(p.weight, 1 / std::max(1.0, p.count - 1 - options_.t0));
    size.fill_(p.rate / std::pow(1 + (options_.lambd * p.rate * p.count), options_.alpha));
  });
}

}  // namespace etude
