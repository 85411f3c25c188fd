// Finds the likeliest tokens of a decoder, greedily or with a beam. It needs only LibTorch.
#pragma once

#include <torch/types.h>

#include <cstdint>
#include <vector>

#include "etude/speech/search_options.hpp"

namespace etude {

/// An autoregressive decoder over a batch of utterances, each with the same number of hypotheses. The decoder keeps
/// the keys and values of the tokens that it has seen, and begins with one empty hypothesis for each utterance.
class StepDecoder {
 public:
  virtual ~StepDecoder() = default;

  /// Takes each hypothesis's new tokens, as int64 [utterances, hypotheses, tokens] on the CPU, and gives the next
  /// token's log-probabilities, as [utterances, hypotheses, vocabulary] on any device.
  virtual at::Tensor step(const at::Tensor& tokens) = 0;

  /// Goes on with these of the present utterances, in this order. Hypothesis k of the new utterance u continues the
  /// hypothesis `parents[u][k]` of the utterance `utterances[u]`. `parents` is int64, on the CPU.
  virtual void select(const std::vector<std::int64_t>& utterances, const at::Tensor& parents) = 0;
};

/// Each utterance's best tokens, without the prompt and the end token. Finished utterances leave the decoder's batch,
/// and so does an utterance whose scores are not finite. Throws InputError for a bad option or prompt.
inline std::vector<TokenIds> search_tokens(StepDecoder& decoder, const std::vector<SearchInput>& inputs,
                                           const SearchOptions& options);

/// Each utterance's likeliest token at each of its `lengths` places, from scores of [utterances, places, vocabulary].
/// Merge a CTC path with `merge_ctc_path`.
inline std::vector<TokenIds> best_paths(const at::Tensor& scores, const at::Tensor& lengths);

}  // namespace etude

#include "etude/speech/detail/search_impl.hpp"
