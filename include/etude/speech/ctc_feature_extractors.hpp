// The spectral front ends of Hugging Face's CTC models, under their names there. Each gives the frames that the
// attention mask of transformers marks for a recording on its own.
#pragma once

#include <cstdint>
#include <vector>

#include "etude/speech/fbank.hpp"
#include "etude/speech/frontend.hpp"

namespace etude {

/// The sizes of a log-mel spectrogram.
struct LogMelOptions {
  /// The number of mel bins.
  std::int64_t n_mels = 80;
  /// In Hz.
  int sampling_rate = 16000;
  /// The samples from one frame to the next.
  std::int64_t hop_length = 160;
  /// The size of the Fourier transform.
  std::int64_t n_fft = 512;
  /// The samples in a frame.
  std::int64_t win_length = 400;
};

/// NeMo's log-mel spectrogram, with each bin brought to mean 0 and variance 1. A recording is padded to two frames.
class ParakeetFeatureExtractor : public Frontend {
 public:
  /// Throws InputError for an option that is out of range.
  explicit ParakeetFeatureExtractor(const LogMelOptions& options = {}, double preemphasis = 0.97);

  int sample_rate() const override { return options_.sampling_rate; }
  std::int64_t output_size() const override { return options_.n_mels; }
  std::int64_t num_frames(std::int64_t samples) const override;
  at::Tensor forward(std::vector<float> samples, Rng& rng) const override;

 private:
  LogMelOptions options_;
  double preemphasis_;
  at::Tensor window_;
  at::Tensor filters_;
};

/// The log-mel spectrogram of Google's LASR models, from 125 to 7500 Hz. A recording is padded to one frame.
class LasrFeatureExtractor : public Frontend {
 public:
  /// Throws InputError for an option that is out of range.
  explicit LasrFeatureExtractor(const LogMelOptions& options = {.n_mels = 128});

  int sample_rate() const override { return options_.sampling_rate; }
  std::int64_t output_size() const override { return options_.n_mels; }
  std::int64_t num_frames(std::int64_t samples) const override;
  at::Tensor forward(std::vector<float> samples, Rng& rng) const override;

 private:
  LogMelOptions options_;
  at::Tensor window_;
  at::Tensor filters_;
};

/// Granite Speech 5's log-mel spectrogram with its deltas, two frames in each output. A recording is padded to the size
/// of the Fourier transform.
class GraniteSpeech5FeatureExtractor : public Frontend {
 public:
  /// Levels more than `floor` powers of ten below the loudest count as silence. Throws InputError for an option that is
  /// out of range.
  explicit GraniteSpeech5FeatureExtractor(const LogMelOptions& options = {}, std::int64_t delta_win_length = 3,
                                          double floor = 8);

  int sample_rate() const override { return options_.sampling_rate; }
  std::int64_t output_size() const override { return 4 * options_.n_mels; }
  std::int64_t num_frames(std::int64_t samples) const override;
  at::Tensor forward(std::vector<float> samples, Rng& rng) const override;

 private:
  LogMelOptions options_;
  std::int64_t reach_;  // of a delta, to each side
  double floor_;
  at::Tensor window_;
  at::Tensor filters_;
};

/// wav2vec2-BERT's front end: Kaldi's filterbanks at 16 kHz, with each bin brought to mean 0 and variance 1, and two
/// frames in each output. A recording is padded to two frames.
class SeamlessM4TFeatureExtractor : public Frontend {
 public:
  /// Throws InputError for a number of bins that is out of range.
  explicit SeamlessM4TFeatureExtractor(std::int64_t num_mel_bins = 80) : fbank_({.n_mels = num_mel_bins}) {}

  int sample_rate() const override { return fbank_.sample_rate(); }
  std::int64_t output_size() const override { return 2 * fbank_.output_size(); }
  std::int64_t num_frames(std::int64_t samples) const override;
  at::Tensor forward(std::vector<float> samples, Rng& rng) const override;

 private:
  static constexpr std::int64_t kTwoFrames = 400 + 160;

  Fbank fbank_;
};

}  // namespace etude

#include "etude/speech/detail/ctc_feature_extractors_impl.hpp"
