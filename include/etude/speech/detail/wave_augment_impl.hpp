// The definitions for etude/speech/wave_augment.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "etude/speech/detail/convolution.hpp"
#include "etude/speech/wave_augment.hpp"

namespace etude {

namespace detail {

inline double mean_power(const std::vector<float>& samples) {
  const double energy = std::accumulate(samples.begin(), samples.end(), 0.0,
                                        [](double sum, double sample) { return sum + (sample * sample); });
  return energy / static_cast<double>(std::max<std::size_t>(samples.size(), 1));
}

inline void amplify(std::vector<float>& samples, double factor) {
  for (float& sample : samples) {
    sample = static_cast<float>(sample * factor);
  }
}

/// Silence stays silent.
inline void set_mean_power(std::vector<float>& samples, double power) {
  if (const double own = mean_power(samples); own > 0) {
    amplify(samples, std::sqrt(power / own));
  }
}

}  // namespace detail

inline std::vector<float> reverberate(const std::vector<float>& samples, const std::vector<float>& rir) {
  detail::require_option(!rir.empty(), "an impulse response's length", rir.size(), "at least 1");
  std::vector<float> result = detail::convolve(samples, rir, std::ranges::max_element(rir) - rir.begin());
  detail::set_mean_power(result, detail::mean_power(samples));
  return result;
}

inline WaveAugment::WaveAugment(const WaveAugmentOptions& options, int sample_rate, const ProgressCallback& on_progress)
    : options_(detail::check(options)) {
  detail::require_option(sample_rate > 0, "a sample rate", sample_rate, "positive");
  if (options.has_rir()) {
    rirs_ = detail::SoundBank(options.rir_list, SoundKind::rir, sample_rate, on_progress);
  }
  if (options.has_noise()) {
    noises_ = detail::SoundBank(options.noise_list, SoundKind::noise, sample_rate, on_progress);
  }
}

inline WaveDraw WaveAugment::draw(Rng& rng) const {
  WaveDraw drawn;
  if (options_.has_rir() && rng.uniform() < options_.rir_prob) {
    drawn.rir = rirs_.draw(rng);
  }
  if (options_.has_noise() && rng.uniform() < options_.noise_prob) {
    drawn.snr = rng.uniform(options_.noise_snr[0], options_.noise_snr[1]);
    drawn.noise_seed = rng.bits();
  }
  if (options_.has_gain() && rng.uniform() < options_.gain_prob) {
    drawn.gain = rng.uniform(options_.gain[0], options_.gain[1]);
  }
  return drawn;
}

inline std::vector<NoisePiece> WaveAugment::pieces(const WaveDraw& draw, std::int64_t samples) const {
  detail::require_option(!draw.snr || !noises().empty(), "a draw's snr", "set", "empty where there is no noise");
  std::vector<NoisePiece> all;
  Rng rng(draw.noise_seed);
  for (std::int64_t start = 0; draw.snr && start < samples;) {
    const std::size_t noise = noises_.draw(rng);
    const std::int64_t length = noises_.length(noise);
    if (noises()[noise].foreground) {
      start = rng.integer(start, samples - 1);
      all.push_back({.noise = noise, .start = start, .count = std::min(length, samples - start)});
      break;
    }
    const std::int64_t count = std::min(length, samples - start);
    all.push_back({.noise = noise, .offset = rng.integer(0, length - count), .start = start, .count = count});
    start += count;
  }
  return all;
}

inline std::vector<float> WaveAugment::apply(std::vector<float> samples, const WaveDraw& draw) const {
  if (draw.rir) {
    detail::require_option(*draw.rir < rirs().size(), "a draw's rir", *draw.rir, "a place among the responses");
    samples = reverberate(samples, rirs_.read(*draw.rir, 0, rirs_.length(*draw.rir)));
  }
  const double power = draw.snr ? detail::mean_power(samples) : 0;
  for (const NoisePiece& piece : pieces(draw, std::ssize(samples))) {
    std::vector<float> noise = noises_.read(piece.noise, piece.offset, piece.count);
    if (power > 0) {
      detail::set_mean_power(noise, power * std::pow(10, -draw.snr.value() / 10));
    }
    const auto place = samples.begin() + piece.start;
    std::transform(noise.begin(), noise.end(), place, place, std::plus{});
  }
  detail::amplify(samples, draw.gain);
  return samples;
}

inline std::vector<Notice> WaveAugment::notices() const {
  std::vector<Notice> all = rirs_.warnings();
  std::ranges::copy(noises_.warnings(), std::back_inserter(all));
  for (const auto& [name, text] : fingerprint()) {
    all.push_back({.message = detail::concat("training has ", name, " ", text)});
  }
  return all;
}

inline Facts WaveAugment::fingerprint() const {
  using detail::concat;
  const auto share = [](double probability) { return concat("on ", 100 * probability, "% of the utterances, "); };
  Facts facts;
  if (options_.has_rir()) {
    facts["reverberation"] = concat(share(options_.rir_prob), "from ", rirs_.summary());
  }
  if (options_.has_noise()) {
    facts["noise"] = concat(share(options_.noise_prob), "at ", options_.noise_snr[0], " to ", options_.noise_snr[1],
                            " dB, from ", noises_.summary());
  }
  if (options_.has_gain()) {
    facts["gain"] = concat(share(options_.gain_prob), "by ", options_.gain[0], " to ", options_.gain[1]);
  }
  return facts;
}

}  // namespace etude
