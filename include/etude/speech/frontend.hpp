// The interface that turns a recording into a model's input.
#pragma once

#include <torch/types.h>

#include <cstdint>
#include <limits>
#include <vector>

#include "etude/core/random.hpp"

namespace etude {

/// A feature extractor. A loader's workers call a front end from several threads at once.
class Frontend {
 public:
  virtual ~Frontend() = default;

  /// The sample rate that `forward` expects, in Hz.
  virtual int sample_rate() const = 0;
  /// The number of values in a frame.
  virtual std::int64_t output_size() const = 0;
  /// The number of frames that so many samples give.
  virtual std::int64_t num_frames(std::int64_t samples) const = 0;
  /// The most samples that the model takes. `forward` cuts a longer recording, and a SpeechDataset leaves it out.
  virtual std::int64_t max_samples() const { return std::numeric_limits<std::int64_t>::max(); }
  /// Whether `forward` draws random numbers, so that its features may not be kept for another epoch.
  virtual bool is_random() const { return false; }
  /// Whether the front end normalises by a corpus's statistics, which stored features must then fit.
  virtual bool has_cmvn() const { return false; }

  /// [frames, output_size] in fp32, from samples in [-1, 1].
  virtual at::Tensor forward(std::vector<float> samples, Rng& rng) const = 0;

  /// Applies the steps that follow a filterbank to features that were stored as [frames, values]. Throws InputError
  /// if the features have the wrong width, or the wrong length for a front end that pads all recordings to one length.
  virtual at::Tensor from_features(const at::Tensor& features) const {
    if (features.size(1) != output_size()) {
      throw InputError(detail::concat("the stored features have ", features.size(1),
                                      " values in a frame, and the front end has ", output_size(),
                                      ": set n_mels to match them"));
    }
    if (const std::int64_t frames = num_frames(1); max_samples() < std::numeric_limits<std::int64_t>::max() &&
                                                   frames == num_frames(max_samples()) && features.size(0) != frames) {
      throw InputError(detail::concat("the stored features have ", features.size(0),
                                      " frames, and the front end always ", "gives ", frames,
                                      ", so they are not this model's: train on the audio"));
    }
    return features;
  }
};

}  // namespace etude
