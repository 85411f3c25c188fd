// Adds up a batch's losses.
#pragma once

#include <torch/types.h>

#include "etude/loss/options.hpp"

namespace asr {

/// Validation keeps the utterances that are too short to spell, for the error rates, and takes no infinite loss from
/// them. `zero_infinity` would also hide the infinite losses of a model that has diverged, and rank that model first.
struct LossSum {
  /// Which utterances are too short, as [batch]. Undefined in training, which has left those utterances out.
  torch::Tensor too_short{};

  etude::LossOptions options() const { return {.per_utterance = too_short.defined()}; }

  /// Takes the result of a loss that was given `options()`.
  torch::Tensor operator()(const torch::Tensor& losses) const {
    return too_short.defined() ? losses.masked_fill(losses.isinf() & too_short.to(losses.device()), 0).sum() : losses;
  }
};

}  // namespace asr
