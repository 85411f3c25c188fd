// The options of reverberation, noise and gain.
#pragma once

#include <array>
#include <filesystem>
#include <vector>

#include "etude/core/detail/checks.hpp"

namespace etude {

/// The options of WaveAugment. The defaults change nothing.
struct WaveAugmentOptions {
  /// Rooms' impulse responses, each as `read_sound_list` takes it. The lists' recordings are pooled.
  std::vector<std::filesystem::path> rir_list{};
  /// The share of the utterances that are reverberated.
  double rir_prob = 0.5;
  /// Recordings of noise, likewise.
  std::vector<std::filesystem::path> noise_list{};
  /// The share of the utterances that get noise.
  double noise_prob = 0.5;
  /// The signal-to-noise ratio is uniform between these, in dB.
  std::array<double, 2> noise_snr{10, 20};
  /// The samples are multiplied by a factor that is uniform between these. Kaldi and Lhotse have 0.125 and 2.
  std::array<double, 2> gain{1, 1};
  /// The share of the utterances that get such a factor.
  double gain_prob = 1;

  /// Whether any utterance is reverberated.
  bool has_rir() const { return !rir_list.empty() && rir_prob > 0; }
  /// Whether any utterance gets noise.
  bool has_noise() const { return !noise_list.empty() && noise_prob > 0; }
  /// Whether any utterance gets another volume.
  bool has_gain() const { return (gain[0] != 1 || gain[1] != 1) && gain_prob > 0; }
};

namespace detail {

inline WaveAugmentOptions check(const WaveAugmentOptions& o) {
  for (const auto& [name, share] :
       {std::pair{"rir_prob", o.rir_prob}, {"noise_prob", o.noise_prob}, {"gain_prob", o.gain_prob}}) {
    require_option(share >= 0 && share <= 1, name, share, "from 0 to 1");
  }
  const auto require_range = [](const char* name, const std::array<double, 2>& range, double low, double high,
                                const char* unit) {
    require_option(low <= range[0] && range[0] <= range[1] && range[1] <= high, name,
                   concat("[", range[0], ", ", range[1], "]"),
                   concat("two ", unit, " from ", low, " to ", high, ", with the lower first"));
  };
  require_range("noise_snr", o.noise_snr, -100, 100, "ratios in dB");
  require_range("gain", o.gain, 0.001, 1000, "factors (not dB)");
  return o;
}

}  // namespace detail

}  // namespace etude
