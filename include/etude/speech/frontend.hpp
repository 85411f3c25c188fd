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
  /// A longer recording is cut to this many samples.
  virtual std::int64_t max_samples() const { return std::numeric_limits<std::int64_t>::max(); }
  /// Whether `forward` draws random numbers, so that its features may not be kept for another epoch.
  virtual bool is_random() const { return false; }

  /// [frames, output_size] in fp32, from samples in [-1, 1].
  virtual at::Tensor forward(std::vector<float> samples, Rng& rng) const = 0;

  /// Applies the steps that follow a filterbank to features that were stored as [frames, values]. Throws InputError
  /// if the features have the wrong width.
  virtual at::Tensor from_features(const at::Tensor& features) const {
    if (features.size(1) != output_size()) {
      throw InputError(detail::concat("the stored features have ", features.size(1),
                                      " values in a frame, and the front end has ", output_size(),
                                      ": set n_mels to match them"));
    }
    return features;
  }
};

}  // namespace etude
