// The definitions for etude/loss/ctc.hpp.
#pragma once

#include "etude/core/detail/batch_info.hpp"
#include "etude/loss/ctc.hpp"
#include "etude/loss/detail/chunked_loss.hpp"

namespace etude {

namespace detail::loss {

/// Tells the trainer of the first utterance that has no alignment, for its warning about the skipped update.
inline void note_unaligned(const Transcripts& text, const LossOptions& options) {
  BatchInfo* batch = options.zero_infinity ? nullptr : BatchInfo::in_forward;
  for (std::int64_t row = 0; batch != nullptr && batch->fault.empty() && row < text.size(); ++row) {
    const std::vector<std::int64_t>& labels = text.labels[row];
    std::int64_t needed = text.tokens[row];
    for (std::size_t i = 1; i < labels.size(); ++i) {
      needed += labels[i] == labels[i - 1] ? 1 : 0;
    }
    if (needed > text.frames[row]) {
      batch->fault =
          concat("row ", row, std::ssize(batch->keys) == text.size() ? " ('" + batch->keys[row] + "')" : "",
                 " is too short for CTC: its ", text.tokens[row], " tokens need ", needed, " frames, and it has ",
                 text.frames[row], ". Leave it out, or set the loss's zero_infinity");
    }
  }
}

}  // namespace detail::loss

ETUDE_INLINE at::Tensor linear_ctc_loss(const at::Tensor& states, const at::Tensor& weight, const at::Tensor& bias,
                                        const at::Tensor& targets, at::IntArrayRef frames, at::IntArrayRef tokens,
                                        const LossOptions& options) {
  using namespace detail::loss;
  require_values("states", states, {kAny, kAny, kAny}, "[batch, frames, width]", states);
  require_output_layer(states, weight, bias);
  Transcripts text(states, weight.size(0), targets, frames, tokens, options);
  note_unaligned(text, options);
  return chunked_loss({.states = states, .weight = weight, .bias = bias}, {},
                      LatticeRows::for_ctc(states, std::move(text), options.blank), options);
}

ETUDE_INLINE at::Tensor ctc_loss(const at::Tensor& logits, const at::Tensor& targets, at::IntArrayRef frames,
                                 at::IntArrayRef tokens, const LossOptions& options) {
  using namespace detail::loss;
  require_values("logits", logits, {kAny, kAny, kAny}, "[batch, frames, classes]", logits);
  Transcripts text(logits, logits.size(2), targets, frames, tokens, options);
  note_unaligned(text, options);
  return chunked_loss({.states = logits}, {}, LatticeRows::for_ctc(logits, std::move(text), options.blank), options);
}

}  // namespace etude
