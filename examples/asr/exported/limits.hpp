// The lengths that an exported model takes. Training, validation, a dry run and decoding all go by them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "etude/config/section.hpp"
#include "etude/exported/size_range.hpp"
#include "etude/speech/tokenizer.hpp"

namespace asr {

/// How many frames a transcript needs. A step is one of the encoder's outputs.
struct Alignment {
  /// The frames that give one step.
  std::int64_t first_frames = 1;
  /// The frames for each further step.
  std::int64_t stride = 1;
  /// CTC takes a step for each token, and one more between two equal tokens.
  bool ctc = false;
  /// Paraformer's predictor fires at most one token in a step.
  bool fires = false;
  /// The tokens that the predictor fires after the transcript.
  std::int64_t extra_tokens = 0;
  /// The tokens at the start of the text for which the model adds steps of its own.
  std::int64_t tags = 0;

  /// As the export has recorded it.
  static Alignment read(etude::Section section) {
    Alignment alignment;
    section.read_within("first_frames", alignment.first_frames, 1, 1 << 24);
    section.read_within("stride", alignment.stride, 1, 1 << 24);
    section.read("ctc", alignment.ctc);
    section.read("fires", alignment.fires);
    section.read_within("extra_tokens", alignment.extra_tokens, 0, 1024);
    section.read_within("tags", alignment.tags, 0, 1024);
    return alignment;
  }

  std::int64_t steps_for(const etude::TokenIds& ids) const {
    const std::int64_t tokens = std::max<std::int64_t>(std::ssize(ids) - tags, 0);
    std::int64_t repeats = 0;
    for (std::int64_t i = tags + 1; i < std::ssize(ids); ++i) {
      repeats += ids[i] == ids[i - 1] ? 1 : 0;
    }
    return std::max(ctc ? tokens + repeats : 0, fires ? tokens + extra_tokens : 0);
  }
};

struct InputLimits {
  etude::SizeRange frames{};
  etude::SizeRange tokens{};
  Alignment alignment{};

  /// Whether the model takes only recordings that are padded to one length, as Whisper does.
  bool has_one_length() const { return frames.low == frames.high; }

  /// The fewest frames that the model runs on at all. torch.export assumes more than one step.
  std::int64_t fewest_frames() const {
    return std::max(frames.low, alignment.stride > 1 ? alignment.first_frames + alignment.stride : 1);
  }

  /// The fewest frames from which the model can give these tokens.
  std::int64_t frames_for(const etude::TokenIds& ids) const {
    return std::max(fewest_frames(), alignment.first_frames + ((alignment.steps_for(ids) - 1) * alignment.stride));
  }
};

}  // namespace asr
