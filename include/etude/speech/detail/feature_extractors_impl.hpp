// The definitions for etude/speech/feature_extractors.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>

#include "etude/speech/detail/model_file_parsing.hpp"
#include "etude/speech/feature_extractors.hpp"

namespace etude {

namespace detail {

inline void check_sampling_rate(int rate) {
  require_option(rate >= 4000 && rate <= 192000, "sampling_rate", rate, "from 4000 to 192000");
}

inline WhisperFeatureOptions check(const WhisperFeatureOptions& o) {
  check_sampling_rate(o.sampling_rate);
  require_option(o.feature_size >= 1 && o.feature_size <= 512, "feature_size", o.feature_size, "from 1 to 512");
  require_option(o.n_fft >= 2 && o.n_fft <= 4000, "n_fft", o.n_fft, "from 2 to 4000");
  require_option(o.hop_length >= 1 && o.hop_length <= 4000, "hop_length", o.hop_length, "from 1 to 4000");
  require_option(o.chunk_length >= 1 && o.chunk_length <= 600, "chunk_length", o.chunk_length, "from 1 to 600");
  require_option(o.dither >= 0 && o.dither <= 1, "dither", o.dither, "from 0 to 1");
  return o;
}

/// [feature_size, bins]: triangles of equal area up to 8 kHz. Slaney's mel scale is linear below 1 kHz, which is 15
/// mel, and from there takes 27 mel for each factor of 6.4.
inline at::Tensor slaney_mel_filters(const WhisperFeatureOptions& options) {
  const double per_mel = std::log(6.4) / 27;
  const at::Tensor mels = torch::linspace(0, 15 + (std::log(8) / per_mel), options.feature_size + 2, at::kDouble);
  const at::Tensor corners = at::where(mels < 15, mels * 200 / 3, 1000 * ((mels - 15) * per_mel).exp()).unsqueeze(1);
  const at::Tensor low = corners.slice(0, 0, -2);
  const at::Tensor peak = corners.slice(0, 1, -1);
  const at::Tensor high = corners.slice(0, 2);
  const at::Tensor bins = torch::linspace(0, options.sampling_rate / 2, (options.n_fft / 2) + 1, at::kDouble);
  const at::Tensor triangles = at::minimum((bins - low) / (peak - low), (high - bins) / (high - peak)).clamp_min(0);
  return (triangles * 2 / (high - low)).to(at::kFloat);
}

}  // namespace detail

inline WhisperFeatureExtractor::WhisperFeatureExtractor(const WhisperFeatureOptions& options)
    : options_(detail::check(options)),
      window_(torch::hann_window(options.n_fft, at::kFloat)),
      filters_(detail::slaney_mel_filters(options)) {}

inline std::int64_t WhisperFeatureExtractor::fitted(std::int64_t samples) const {
  const std::int64_t least = options_.pad_to_chunk ? max_samples() : std::max(options_.n_fft, options_.hop_length);
  return std::clamp(samples, least, max_samples());
}

inline at::Tensor WhisperFeatureExtractor::forward(std::vector<float> samples, Rng& rng) const {
  samples.resize(fitted(std::ssize(samples)));
  at::Tensor signal = torch::from_blob(samples.data(), {1, std::ssize(samples)});
  if (is_random()) {
    signal = signal.add(torch::randn(signal.sizes(), rng.generator()), options_.dither);
  }
  const at::Tensor frames = at::reflection_pad1d(signal, {options_.n_fft / 2, options_.n_fft / 2})[0]
                                .unfold(0, options_.n_fft, options_.hop_length)
                                .narrow(0, 0, std::ssize(samples) / options_.hop_length);
  const at::Tensor spectrum = at::fft_rfft(frames * window_);
  const at::Tensor power = torch::real(spectrum).square() + torch::imag(spectrum).square();
  const at::Tensor levels = power.matmul(filters_.t()).clamp_min(1e-10).log10();
  return (levels.maximum(levels.max() - 8) + 4) / 4;  // 80 dB below the loudest counts as silence
}

inline Wav2Vec2FeatureExtractor::Wav2Vec2FeatureExtractor(const Wav2Vec2FeatureOptions& options) : options_(options) {
  detail::check_sampling_rate(options.sampling_rate);
}

inline at::Tensor Wav2Vec2FeatureExtractor::forward(std::vector<float> samples, Rng& /*rng*/) const {
  samples.resize(num_frames(std::ssize(samples)));
  const at::Tensor signal = torch::from_blob(samples.data(), {std::ssize(samples), 1});
  return options_.do_normalize ? (signal - signal.mean()) / (signal.var(/*unbiased=*/false) + 1e-7).sqrt()
                               : signal.clone();
}

inline std::shared_ptr<const Frontend> parse_feature_extractor(const ModelFile& file) {
  Section top = detail::settings_of(file);
  Section settings = top.has("feature_extractor") ? top.section("feature_extractor") : top;
  if (settings.get("padding_value", 0.0) != 0) {
    settings.fail("padding_value", "is not supported: set it to 0");
  }
  if (settings.get<std::string>("padding_side", "right") != "right") {
    settings.fail("padding_side", "is not supported: set it to right");
  }
  // The first models' files do not name their class.
  bool whisper = settings.has("n_fft");
  settings.choose("feature_extractor_type", whisper,
                  {{"WhisperFeatureExtractor", true}, {"Wav2Vec2FeatureExtractor", false}});
  if (whisper) {
    WhisperFeatureOptions options;
    settings.read("feature_size", options.feature_size);
    settings.read("sampling_rate", options.sampling_rate);
    settings.read("hop_length", options.hop_length);
    settings.read("n_fft", options.n_fft);
    settings.read("chunk_length", options.chunk_length);
    settings.read("dither", options.dither);
    return settings.checked([&] { return std::make_shared<WhisperFeatureExtractor>(options); });
  }
  if (settings.get("feature_size", 1) != 1) {
    settings.fail("feature_size", "must be 1 for a waveform: name the class in feature_extractor_type");
  }
  Wav2Vec2FeatureOptions options;
  settings.read("sampling_rate", options.sampling_rate);
  settings.read("do_normalize", options.do_normalize);
  return settings.checked([&] { return std::make_shared<Wav2Vec2FeatureExtractor>(options); });
}

}  // namespace etude
