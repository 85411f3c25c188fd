// Log-mel filterbank features, as Kaldi's compute-fbank-feats gives them.
#pragma once

#include <cstdint>
#include <vector>

#include "etude/speech/frontend.hpp"

namespace etude {

/// Kaldi's `window-type`.
enum class WindowType : std::uint8_t {
  povey,        ///< Kaldi's default: Hann's to the power of 0.85
  hamming,      ///< Hamming's
  hanning,      ///< Hann's
  blackman,     ///< Blackman's
  rectangular,  ///< no window
};

/// The options of Fbank.
struct FbankOptions {
  /// The sample rate, in Hz.
  int fs = 16000;
  /// The number of mel bins.
  std::int64_t n_mels = 80;
  /// Takes each utterance's own mean out of each bin, and with the mean much of the microphone and the voice.
  bool subtract_mean = false;
  /// The window by which each frame is multiplied.
  WindowType window = WindowType::povey;
  /// A frame's length, in milliseconds.
  std::int64_t frame_length = 25;
  /// The time from one frame to the next, in milliseconds.
  std::int64_t frame_shift = 10;
  /// The standard deviation of the noise that is added to each frame, after `upscale_samples`.
  double dither = 0;
  /// Whether every frame lies inside the recording. If not, the recording is mirrored at its ends.
  bool snip_edges = true;
  /// Multiplies the samples by 32768, to the scale at which Kaldi reads them.
  bool upscale_samples = true;
};

/// Kaldi's filterbanks. A recording that is shorter than a frame is padded to one frame.
class Fbank : public Frontend {
 public:
  /// Throws InputError for an option that is out of range.
  explicit Fbank(const FbankOptions& options = {});

  int sample_rate() const override { return options_.fs; }
  std::int64_t output_size() const override { return options_.n_mels; }
  std::int64_t num_frames(std::int64_t samples) const override;
  bool is_random() const override { return options_.dither != 0; }
  at::Tensor forward(std::vector<float> samples, Rng& rng) const override;
  at::Tensor from_features(const at::Tensor& features) const override;

 private:
  at::Tensor frames_of(const at::Tensor& signal) const;

  FbankOptions options_;
  std::int64_t length_;
  std::int64_t shift_;
  std::int64_t fft_size_;
  at::Tensor window_;
  at::Tensor filters_;
};

}  // namespace etude

#include "etude/speech/detail/fbank_impl.hpp"
