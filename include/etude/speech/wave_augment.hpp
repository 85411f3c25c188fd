// Reverberation, noise and gain on the waveform, as Lhotse computes them. It needs libsndfile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "etude/core/random.hpp"
#include "etude/data/wave_augment_options.hpp"
#include "etude/speech/detail/sound_bank.hpp"

namespace etude {

/// The samples convolved with a room's impulse response. The result starts at the response's peak, and has the
/// samples' length and power. Its bits do not depend on the threads. Throws InputError for an empty response.
inline std::vector<float> reverberate(const std::vector<float>& samples, const std::vector<float>& rir);

/// The random choices for one utterance.
struct WaveDraw {
  /// The impulse response, by its place in `WaveAugment::rirs`; none for no reverberation.
  std::optional<std::size_t> rir{};
  /// The signal-to-noise ratio in dB; none for no noise.
  std::optional<double> snr{};
  /// Chooses the pieces of noise, once the utterance's length is known.
  std::uint64_t noise_seed = 0;
  /// The factor for the samples.
  double gain = 1;

  /// Whether the utterance stays as it is.
  bool changes_nothing() const { return !rir && !snr && gain == 1; }
};

/// A stretch of one noise in an utterance. All numbers count samples at the utterance's rate.
struct NoisePiece {
  /// The noise, by its place in `WaveAugment::noises`.
  std::size_t noise = 0;
  /// Where the piece starts in the noise.
  std::int64_t offset = 0;
  /// Where the piece starts in the utterance.
  std::int64_t start = 0;
  /// The piece's length.
  std::int64_t count = 0;
};

/// Reverberates an utterance, then adds noise, then changes the volume. The length stays, and nothing is clipped.
/// A SpeechDataset makes one from `DataOptions::wave_augment`. Any thread may call it.
///
/// Only the lists are in memory. Each response and each piece of noise is read when it is drawn, and resampled.
class WaveAugment {
 public:
  /// Reads the lists, and the start and the end of each recording. A recording that is silent, or a noise of under
  /// 0.1 s, is left out and named in `notices`. Throws InputError for a bad option, list or recording, for a response
  /// of over 20 s, and for a list of which nothing is left.
  WaveAugment(const WaveAugmentOptions& options, int sample_rate, const ProgressCallback& on_progress = {});

  /// Makes the three choices, which are independent. A part that the options leave off takes nothing from `rng`.
  WaveDraw draw(Rng& rng) const;

  /// The noise for an utterance of so many samples. A longer noise starts at a uniform offset, and a shorter noise is
  /// followed by further draws. A foreground noise starts at a uniform place in what is left, and is the last.
  std::vector<NoisePiece> pieces(const WaveDraw& draw, std::int64_t samples) const;

  /// The changed samples. Each piece of noise has the drawn ratio to the reverberated utterance's mean power; in a
  /// silent utterance the noise keeps its own level. Throws InputError if a drawn recording can no longer be read.
  std::vector<float> apply(std::vector<float> samples, const WaveDraw& draw) const;

  /// The impulse responses that may be drawn.
  const std::vector<Sound>& rirs() const { return rirs_.sounds(); }
  /// The noises that may be drawn.
  const std::vector<Sound>& noises() const { return noises_.sounds(); }

  /// What the augmentation does, and the recordings that are left out.
  std::vector<Notice> notices() const;
  /// What the results depend on: the options, and the recordings' names, lengths and weights. The recordings may move.
  Facts fingerprint() const;

 private:
  WaveAugmentOptions options_;
  detail::SoundBank rirs_;
  detail::SoundBank noises_;
};

}  // namespace etude

#include "etude/speech/detail/wave_augment_impl.hpp"
