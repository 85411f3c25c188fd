// The definitions for etude/loss/ctc.hpp.
#pragma once

#include "etude/detail/loss/chunked_loss.hpp"
#include "etude/loss/ctc.hpp"

namespace etude {

ETUDE_INLINE at::Tensor linear_ctc_loss(const at::Tensor& states, const at::Tensor& weight, const at::Tensor& bias,
                                        const at::Tensor& targets, at::IntArrayRef frames, at::IntArrayRef tokens,
                                        const LossOptions& options) {
  using namespace detail::loss;
  require_values("states", states, {kAny, kAny, kAny}, "[batch, frames, width]", states);
  require_output_layer(states, weight, bias);
  Transcripts text(states, weight.size(0), targets, frames, tokens, options);
  return chunked_loss({.states = states, .weight = weight, .bias = bias}, {},
                      LatticeRows::for_ctc(states, std::move(text), options.blank), options);
}

ETUDE_INLINE at::Tensor ctc_loss(const at::Tensor& logits, const at::Tensor& targets, at::IntArrayRef frames,
                                 at::IntArrayRef tokens, const LossOptions& options) {
  using namespace detail::loss;
  require_values("logits", logits, {kAny, kAny, kAny}, "[batch, frames, classes]", logits);
  Transcripts text(logits, logits.size(2), targets, frames, tokens, options);
  return chunked_loss({.states = logits}, {}, LatticeRows::for_ctc(logits, std::move(text), options.blank), options);
}

}  // namespace etude
