// The definitions for etude/loss/transducer.hpp.
#pragma once

#include "etude/loss/detail/chunked_loss.hpp"
#include "etude/loss/detail/simple_joiner.hpp"
#include "etude/loss/transducer.hpp"

namespace etude {

namespace detail::loss {

inline void require_bounds(const RnntBounds& bounds, std::int64_t batch, std::int64_t frames) {
  require_option(bounds.band > 0, "the band of the loss's bounds", bounds.band, "positive");
  require_shape("bounds.starts", bounds.starts, {batch, frames}, "[batch, frames]");
}

/// Without bounds, the loss is exact.
inline at::Tensor joiner_loss(const at::Tensor& encoded, const at::Tensor& predicted, const Joiner& joiner,
                              const RnntBounds* bounds, const at::Tensor& targets, at::IntArrayRef frames,
                              at::IntArrayRef tokens, const LossOptions& options) {
  require_values("encoded", encoded, {kAny, kAny, kAny}, "[batch, frames, width]", encoded);
  require_values("predicted", predicted, {encoded.size(0), kAny, encoded.size(2)}, "[batch, contexts, width]", encoded);
  require_output_layer(encoded, joiner.weight, joiner.bias);
  if (joiner.activation != Activation::tanh && joiner.activation != Activation::relu) {
    throw InputError("the joiner's activation is one that only the fused operators take: choose tanh or relu");
  }
  if (bounds != nullptr) {
    require_bounds(*bounds, encoded.size(0), encoded.size(1));
  }
  const RnntBounds kept = bounds != nullptr ? *bounds : RnntBounds{.band = predicted.size(1)};
  Transcripts text(encoded, joiner.weight.size(0), targets, frames, tokens, options);
  return chunked_loss({encoded, predicted, joiner.weight, joiner.bias}, joiner.activation,
                      LatticeRows::for_transducer(encoded, std::move(text), options.blank, predicted.size(1),
                                                  std::min(kept.band, predicted.size(1)), kept.starts),
                      options);
}

}  // namespace detail::loss

ETUDE_INLINE at::Tensor rnnt_loss(const at::Tensor& logits, const at::Tensor& targets, at::IntArrayRef frames,
                                  at::IntArrayRef tokens, const LossOptions& options) {
  using namespace detail::loss;
  require_values("logits", logits, {kAny, kAny, kAny, kAny}, "[batch, frames, contexts, classes]", logits);
  Transcripts text(logits, logits.size(3), targets, frames, tokens, options);
  return chunked_loss(
      {.states = logits}, {},
      LatticeRows::for_transducer(logits, std::move(text), options.blank, logits.size(2), logits.size(2)), options);
}

ETUDE_INLINE at::Tensor joiner_rnnt_loss(const at::Tensor& encoded, const at::Tensor& predicted, const Joiner& joiner,
                                         const at::Tensor& targets, at::IntArrayRef frames, at::IntArrayRef tokens,
                                         const LossOptions& options) {
  return detail::loss::joiner_loss(encoded, predicted, joiner, nullptr, targets, frames, tokens, options);
}

ETUDE_INLINE SimpleRnntLoss simple_rnnt_loss(const at::Tensor& am, const at::Tensor& lm, const at::Tensor& targets,
                                             at::IntArrayRef frames, at::IntArrayRef tokens,
                                             const SimpleRnntOptions& simple, const LossOptions& options) {
  using namespace detail::loss;
  require_values("am", am, {kAny, kAny, kAny}, "[batch, frames, classes]", am);
  require_values("lm", lm, {am.size(0), kAny, am.size(2)}, "[batch, contexts, classes]", am);
  detail::require_option(am.size(0) > 0 && am.size(1) > 0, "the shape of the loss's am", am.sizes(), "not empty");
  detail::require_option(simple.band >= 2, "the loss's band", simple.band, "2 or more");
  detail::require_option(simple.lm_scale >= 0 && simple.lm_scale <= 1, "the loss's lm_scale", simple.lm_scale,
                         "from 0 to 1");
  detail::require_option(simple.am_scale >= 0 && simple.am_scale + simple.lm_scale <= 1, "the loss's am_scale",
                         simple.am_scale, "from 0 to 1 less lm_scale");
  const LatticeRows rows = LatticeRows::for_transducer(
      am, Transcripts(am, am.size(2), targets, frames, tokens, options), options.blank, lm.size(1), lm.size(1));

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor lengths = at::stack({at::tensor(frames), at::tensor(tokens)}).to(am.device());
  const at::Tensor table =
      simple_table(am, lm, rows.columns().view({am.size(0), -1, 2}), lengths[0], lengths[1], simple);
  const Alignments found = align({table.detach(), frames, tokens}, /*with_occupancy=*/true, options.zero_infinity);
  const at::Tensor losses = LatticeFunction::apply(table, found);
  return {options.per_utterance ? losses : losses.sum(),
          {band_starts(found.occupancy, lengths[0], lengths[1], simple.band), simple.band}};
}

ETUDE_INLINE at::Tensor pruned_rnnt_loss(const at::Tensor& encoded, const at::Tensor& predicted, const Joiner& joiner,
                                         const RnntBounds& bounds, const at::Tensor& targets, at::IntArrayRef frames,
                                         at::IntArrayRef tokens, const LossOptions& options) {
  return detail::loss::joiner_loss(encoded, predicted, joiner, &bounds, targets, frames, tokens, options);
}

ETUDE_INLINE at::Tensor prune_contexts(const at::Tensor& predicted, const RnntBounds& bounds) {
  using namespace detail::loss;
  require_values("predicted", predicted, {kAny, kAny, kAny}, "[batch, contexts, width]", predicted);
  require_bounds(bounds, predicted.size(0), kAny);
  const at::Tensor starts = bounds.starts.to(predicted.device(), at::kLong);
  const at::Tensor contexts =
      (starts.unsqueeze(2) + at::arange(bounds.band, starts.options())).clamp(0, predicted.size(1) - 1);
  const at::Tensor firsts = at::arange(starts.size(0), starts.options()).view({-1, 1, 1}) * predicted.size(1);
  return predicted.flatten(0, 1).index_select(0, (contexts + firsts).flatten()).unflatten(0, contexts.sizes());
}

ETUDE_INLINE at::Tensor pruned_rnnt_loss(const at::Tensor& logits, const RnntBounds& bounds, const at::Tensor& targets,
                                         at::IntArrayRef frames, at::IntArrayRef tokens, const LossOptions& options) {
  using namespace detail::loss;
  require_bounds(bounds, kAny, kAny);
  require_values("logits", logits, {bounds.starts.size(0), bounds.starts.size(1), bounds.band, kAny},
                 "[batch, frames, band, classes]", logits);
  Transcripts text(logits, logits.size(3), targets, frames, tokens, options);
  const std::int64_t contexts = text.most_tokens + 1;
  return chunked_loss(
      {.states = logits}, {},
      LatticeRows::for_transducer(logits, std::move(text), options.blank, contexts, bounds.band, bounds.starts),
      options);
}

}  // namespace etude
