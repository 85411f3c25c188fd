// The definitions for etude/optim/rprop.hpp.
#pragma once

#include <array>

#include "etude/core/version.hpp"
#include "etude/optim/detail/unfused.hpp"
#include "etude/optim/rprop.hpp"

namespace etude {

ETUDE_INLINE Rprop::Rprop(const RpropOptions& o)
    : UnfusedOptimizer("Rprop", {o.lr, 0, o.groups}, {"prev", "step_size"}), options_(o) {
  detail::require_option(o.etas[0] > 0 && o.etas[0] < 1 && o.etas[1] > 1, "etas", at::ArrayRef<double>(o.etas),
                         "one between 0 and 1, and one above 1");
}

ETUDE_INLINE void Rprop::step(const OptimizerStep& step) {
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

}  // namespace etude
