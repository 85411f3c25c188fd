// The options of the speech losses.
#pragma once

#include <cstdint>

#include "etude/kernels/activation.hpp"

namespace etude {

/// The options of the CTC and transducer losses.
struct LossOptions {
  /// The blank's class.
  std::int64_t blank = 0;
  /// An utterance that has no alignment gives a loss and a gradient of 0. Otherwise its loss is infinity, and its
  /// frames' gradient is NaN.
  bool zero_infinity = false;
  /// Give [batch], in place of the sum. On a CPU, backward then computes the logits again, in a third more time.
  bool per_utterance = false;
  /// The most rows of logits to hold at once; 0 chooses by their size. On a CPU, the logits of an utterance that has
  /// more rows are computed twice. On a GPU, all but the batch's last so many are.
  std::int64_t chunk_rows = 0;
  /// Accept the blank's class as a label, as PyTorch does, for a tokenizer that gives that class to unknown text.
  /// Otherwise a blank label is refused, since it usually is padding that was counted.
  bool blank_in_targets = false;
};

/// The options of `linear_cross_entropy`.
struct CrossEntropyOptions {
  /// The label of a position that does not count.
  std::int64_t ignore_index = -100;
  /// The most rows of logits to hold at once; 0 chooses by their size.
  std::int64_t chunk_rows = 0;
};

/// The options of `simple_rnnt_loss`.
struct SimpleRnntOptions {
  /// The contexts to keep at each frame, at least 2. A frame can then emit one token fewer than this.
  std::int64_t band = 5;
  /// The share of each log-probability that comes from the predictor alone.
  double lm_scale = 0;
  /// The share that comes from the encoder, with the mean of the utterance's predictions.
  double am_scale = 0;
};

}  // namespace etude
