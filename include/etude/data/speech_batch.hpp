// A ready-made batch type for speech recognition.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "etude/data/padding.hpp"

namespace etude {

/// Padded features and tokens, with all that the trainer can use to count and to name a batch.
struct SpeechBatch {
  /// Each utterance's key, for messages.
  std::vector<std::string> keys{};
  /// [utterances, frames, features]
  Padded speech{};
  /// [utterances, tokens]
  Padded text{};
  /// With a mixture, the name of each utterance's corpus.
  std::vector<std::string> corpora{};
  /// Each utterance's transcript as it was written, to score against.
  std::vector<std::string> transcripts{};
  /// A model's further inputs, such as hotwords, in the order in which the model takes them after the text's lengths.
  std::vector<at::Tensor> inputs{};

  /// The number of utterances.
  std::int64_t size() const { return std::ssize(speech.sizes); }
  /// The number of frames that are not padding.
  std::int64_t frames() const { return c10::sum_integers(speech.sizes); }
  /// The number of frames with the padding.
  std::int64_t padded_frames() const { return speech.values.size(0) * speech.values.size(1); }

  /// For messages about this batch.
  std::vector<std::vector<std::int64_t>> shapes() const {
    return {speech.values.sizes().vec(), text.values.sizes().vec()};
  }

  /// A copy on a device, made without waiting for it.
  SpeechBatch to(at::Device device) const {
    SpeechBatch copy{keys, speech.to(device), text.to(device), corpora, transcripts};
    for (const at::Tensor& input : inputs) {
      copy.inputs.push_back(etude::to_device(input, device));
    }
    return copy;
  }
  /// A copy in pinned memory.
  SpeechBatch pin_memory() const {
    SpeechBatch copy{keys, speech.pin_memory(), text.pin_memory(), corpora, transcripts};
    for (const at::Tensor& input : inputs) {
      copy.inputs.push_back(detail::pinned(input));
    }
    return copy;
  }
};

}  // namespace etude
