// The cross entropy of a language model, with its output layer.
#pragma once

#include <torch/types.h>

#include "etude/core/error.hpp"
#include "etude/loss/options.hpp"

namespace etude {

/// What `linear_cross_entropy` gives.
struct CrossEntropy {
  /// The sum over the labelled positions, in fp32 at least.
  at::Tensor loss{};
  /// The likeliest class at each labelled position, and -1 elsewhere, in the labels' shape.
  at::Tensor predictions{};
};

/// The cross entropy of `linear(states, weight, bias)`, without ever holding all the logits. A CPU makes none for a
/// position that does not count, and a frozen weight costs no gradient.
///
/// `states` is [..., width], `weight` is [classes, width], and `labels` is [...]; `bias` may be undefined. A shape or a
/// label that does not fit is an InputError. A GPU is never waited for, so there a bad label makes the loss NaN.
CrossEntropy linear_cross_entropy(const at::Tensor& states, const at::Tensor& weight, const at::Tensor& bias,
                                  const at::Tensor& labels, const CrossEntropyOptions& options = {});

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/loss/detail/cross_entropy_impl.hpp"
#endif
