// The front ends of Hugging Face's Whisper and wav2vec2, under their names there.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "etude/speech/frontend.hpp"
#include "etude/speech/model_file.hpp"

namespace etude {

/// The options of WhisperFeatureExtractor.
struct WhisperFeatureOptions {
  /// The number of mel bins.
  std::int64_t feature_size = 80;
  /// In Hz.
  int sampling_rate = 16000;
  /// The samples from one frame to the next.
  std::int64_t hop_length = 160;
  /// The samples in a frame.
  std::int64_t n_fft = 400;
  /// In seconds.
  std::int64_t chunk_length = 30;
  /// The standard deviation of the noise that is added to the samples.
  double dither = 0;
  /// False leaves a shorter recording its own length, for an encoder that takes any.
  bool pad_to_chunk = true;
};

/// Whisper's log-mel spectrogram, time first, of a recording that is padded with silence or cut to `chunk_length`.
class WhisperFeatureExtractor : public Frontend {
 public:
  /// Throws InputError for an option that is out of range.
  explicit WhisperFeatureExtractor(const WhisperFeatureOptions& options = {});

  int sample_rate() const override { return options_.sampling_rate; }
  std::int64_t output_size() const override { return options_.feature_size; }
  std::int64_t num_frames(std::int64_t samples) const override { return fitted(samples) / options_.hop_length; }
  std::int64_t max_samples() const override { return options_.chunk_length * options_.sampling_rate; }
  bool is_random() const override { return options_.dither != 0; }
  at::Tensor forward(std::vector<float> samples, Rng& rng) const override;

 private:
  std::int64_t fitted(std::int64_t samples) const;

  WhisperFeatureOptions options_;
  at::Tensor window_;
  at::Tensor filters_;
};

/// The options of Wav2Vec2FeatureExtractor.
struct Wav2Vec2FeatureOptions {
  /// In Hz.
  int sampling_rate = 16000;
  /// Brings each recording to mean 0 and variance 1.
  bool do_normalize = true;
  /// What is added to the variance there.
  double epsilon = 1e-7;
};

/// The waveform itself, as [samples, 1].
class Wav2Vec2FeatureExtractor : public Frontend {
 public:
  /// Throws InputError for an option that is out of range.
  explicit Wav2Vec2FeatureExtractor(const Wav2Vec2FeatureOptions& options = {});

  int sample_rate() const override { return options_.sampling_rate; }
  std::int64_t output_size() const override { return 1; }
  std::int64_t num_frames(std::int64_t samples) const override { return samples > 0 ? samples : 1; }
  at::Tensor forward(std::vector<float> samples, Rng& rng) const override;

 private:
  Wav2Vec2FeatureOptions options_;
};

/// The front end that a `preprocessor_config.json` describes, or the `feature_extractor` of a
/// `processor_config.json`: one of these two, OmniASR's, or one of ctc_feature_extractors.hpp. Throws an InputError
/// that names any other class of feature extractor.
inline std::shared_ptr<const Frontend> parse_feature_extractor(const ModelFile& file);

}  // namespace etude

#include "etude/speech/detail/feature_extractor_settings.hpp"
#include "etude/speech/detail/feature_extractors_impl.hpp"
