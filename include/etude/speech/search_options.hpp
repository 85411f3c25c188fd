// What a search over a decoder is given.
#pragma once

#include <torch/types.h>

#include <cstdint>

#include "etude/speech/tokenizer.hpp"

namespace etude {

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
  /// The hypotheses that are kept. With 1 the search is greedy, and the options below have no effect.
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
};

}  // namespace etude
