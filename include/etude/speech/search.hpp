// Finds the likeliest tokens of a decoder, greedily or with a beam. It needs only LibTorch.
#pragma once

#include <torch/types.h>

#include <cstdint>
#include <vector>

#include "etude/speech/tokenizer.hpp"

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

/// What a search needs of one utterance.
struct SearchInput {
  /// The tokens that the decoder gets first. All prompts of a search have the same length, of at least 1.
  TokenIds prompt{};
  /// The most tokens to give after the prompt, with the end token.
  std::int64_t max_tokens = 0;
  /// With a `ctc_weight`: the CTC head's log-probabilities, as [steps, vocabulary].
  at::Tensor ctc_log_probs{};
};

/// Whose rules a beam follows.
enum class BeamStyle : std::uint8_t {
  transformers,  ///< the beam stays full, and finished hypotheses compete by their score for each token
  espnet,        ///< FunASR's too: a finished hypothesis leaves the beam, and CTC's prefix score may take part
};

/// The options of `search_tokens`.
struct SearchOptions {
  /// The token that ends a hypothesis.
  std::int64_t end_id = 0;
  /// Tokens that are never given.
  TokenIds suppress_ids{};
  /// Tokens that are not given first.
  TokenIds begin_suppress_ids{};
  /// The hypotheses that are kept. With 1 the search is greedy, and the options below have no effect, but for the last.
  std::int64_t beam_size = 1;
  /// The rules of the beam.
  BeamStyle style = BeamStyle::transformers;
  /// For transformers' style: a finished hypothesis's score is divided by its length to this power.
  double length_penalty = 1;
  /// For ESPnet's style: the share of CTC's prefix score in a hypothesis's score, from 0 to 1.
  double ctc_weight = 0;
  /// CTC's blank.
  std::int64_t blank_id = 0;
  /// For ESPnet's style: added to a score for each token.
  double token_bonus = 0;
  /// For ESPnet's style: stop once the hypotheses of three lengths in a row have finished far behind the best.
  bool detect_end = true;
  /// If none of several utterances has ended after so many tokens, all end there. 0 never gives up.
  std::int64_t give_up_after = 0;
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
