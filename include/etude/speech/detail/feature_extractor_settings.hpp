// The definition of parse_feature_extractor, which makes each class of Hugging Face's feature extractors from its
// settings.
#pragma once

#include <algorithm>
#include <memory>
#include <string>

#include "etude/speech/ctc_feature_extractors.hpp"
#include "etude/speech/detail/model_file_parsing.hpp"
#include "etude/speech/feature_extractors.hpp"

namespace etude {

namespace detail {

/// Only a model that is always given a mask can be padded otherwise than transformers pads it.
inline void require_zero_padding(Section& settings) {
  if (settings.get("padding_value", 0.0) != 0) {
    settings.fail("padding_value", "is not supported: set it to 0");
  }
}

inline std::shared_ptr<const Frontend> whisper_extractor(Section& settings) {
  require_zero_padding(settings);
  WhisperFeatureOptions options;
  settings.read("feature_size", options.feature_size);
  settings.read("sampling_rate", options.sampling_rate);
  settings.read("hop_length", options.hop_length);
  settings.read("n_fft", options.n_fft);
  settings.read("chunk_length", options.chunk_length);
  settings.read("dither", options.dither);
  return settings.checked([&] { return std::make_shared<WhisperFeatureExtractor>(options); });
}

inline std::shared_ptr<const Frontend> waveform_extractor(Section& settings, Wav2Vec2FeatureOptions options) {
  require_zero_padding(settings);
  if (settings.get("feature_size", 1) != 1) {
    settings.fail("feature_size", "must be 1 for a waveform: name the class in feature_extractor_type");
  }
  settings.read("sampling_rate", options.sampling_rate);
  settings.read("do_normalize", options.do_normalize);
  return settings.checked([&] { return std::make_shared<Wav2Vec2FeatureExtractor>(options); });
}

inline std::shared_ptr<const Frontend> wav2vec2_extractor(Section& settings) {
  return waveform_extractor(settings, {});
}

inline std::shared_ptr<const Frontend> omni_asr_extractor(Section& settings) {
  return waveform_extractor(settings, {.epsilon = 1e-5});
}

inline LogMelOptions log_mel_options(Section& settings, const std::string& bins_key, std::int64_t bins) {
  require_zero_padding(settings);
  LogMelOptions options{.n_mels = settings.get(bins_key, bins)};
  settings.read("sampling_rate", options.sampling_rate);
  settings.read("hop_length", options.hop_length);
  settings.read("n_fft", options.n_fft);
  settings.read("win_length", options.win_length);
  return options;
}

inline std::shared_ptr<const Frontend> parakeet_extractor(Section& settings) {
  const bool is_listed = std::ranges::count(settings.unread(), "preemphasis") > 0;  // null turns it off
  const double preemphasis = settings.get("preemphasis", is_listed ? 0 : 0.97);
  const LogMelOptions options = log_mel_options(settings, "feature_size", 80);
  return settings.checked([&] { return std::make_shared<ParakeetFeatureExtractor>(options, preemphasis); });
}

inline std::shared_ptr<const Frontend> lasr_extractor(Section& settings) {
  const LogMelOptions options = log_mel_options(settings, "feature_size", 128);
  return settings.checked([&] { return std::make_shared<LasrFeatureExtractor>(options); });
}

inline std::shared_ptr<const Frontend> granite_extractor(Section& settings) {
  const LogMelOptions options = log_mel_options(settings, "num_mel_bins", 80);
  const auto deltas = settings.get<std::int64_t>("delta_win_length", 3);
  const double floor = settings.get("logmel_floor_db", 8.0);
  return settings.checked([&] { return std::make_shared<GraniteSpeech5FeatureExtractor>(options, deltas, floor); });
}

inline std::shared_ptr<const Frontend> seamless_extractor(Section& settings) {
  if (settings.get("stride", 2) != 2) {
    settings.fail("stride", "is not supported: set it to 2");
  }
  if (settings.get("sampling_rate", 16000) != 16000) {
    settings.fail("sampling_rate", "is not supported: set it to 16000");
  }
  const auto bins = settings.get<std::int64_t>("num_mel_bins", 80);
  return settings.checked([&] { return std::make_shared<SeamlessM4TFeatureExtractor>(bins); });
}

inline std::shared_ptr<const Frontend> feature_extractor_from(Section& settings) {
  if (settings.get<std::string>("padding_side", "right") != "right") {
    settings.fail("padding_side", "is not supported: set it to right");
  }
  // The first models' files do not name their class.
  auto* make = settings.has("n_fft") ? whisper_extractor : wav2vec2_extractor;
  settings.choose("feature_extractor_type", make,
                  {{"WhisperFeatureExtractor", whisper_extractor},
                   {"Wav2Vec2FeatureExtractor", wav2vec2_extractor},
                   {"SeamlessM4TFeatureExtractor", seamless_extractor},
                   {"ParakeetFeatureExtractor", parakeet_extractor},
                   {"LasrFeatureExtractor", lasr_extractor},
                   {"GraniteSpeech5FeatureExtractor", granite_extractor},
                   {"OmniASRFeatureExtractor", omni_asr_extractor}});
  return make(settings);
}

}  // namespace detail

inline std::shared_ptr<const Frontend> parse_feature_extractor(const ModelFile& file) {
  Section top = detail::settings_of(file);
  Section settings = top.has("feature_extractor") ? top.section("feature_extractor") : top;
  return detail::feature_extractor_from(settings);
}

}  // namespace etude
