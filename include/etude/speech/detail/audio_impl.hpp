// The definitions for etude/speech/audio.hpp.
#pragma once

#include <algorithm>
#include <cmath>

#include "etude/data/resample.hpp"
#include "etude/speech/audio.hpp"
#include "etude/speech/detail/mono_reader.hpp"

namespace etude {

namespace detail {

/// `count_samples`, for a recording that is open.
inline std::int64_t samples_in(const SoundFile& sound, const Utterance& utterance, int rate) {
  const int own_rate = sound.info().samplerate;
  sf_count_t frames = sound.info().frames;
  // A file that was cut short keeps the length that it had, so that a resumed run has the same batches.
  if (const std::optional<double> seconds = sound.wav_seconds(); seconds && sound.is_cut_short()) {
    frames = std::llround(std::min(*seconds, 1e7) * own_rate);
  } else if (!sound.knows_length()) {
    return std::ssize(read_audio(utterance, rate));
  }
  return ((range_of(utterance, sound, frames).second * rate) + own_rate - 1) / own_rate;
}

}  // namespace detail

inline std::int64_t count_samples(const Utterance& utterance, int rate) {
  return detail::samples_in(detail::SoundFile(utterance, /*load=*/false), utterance, rate);
}

inline std::vector<float> read_audio(const Utterance& utterance, int rate) {
  detail::MonoReader reader(utterance);
  std::vector<float> mono = reader.read(SF_COUNT_MAX);
  if (reader.rate() == rate) {
    return mono;
  }
  return resample(mono, reader.rate(), rate, reader.filter());
}

inline double seconds_of(const Utterance& utterance) {
  constexpr int rate = 16000;
  return static_cast<double>(count_samples(utterance, rate)) / rate;
}

inline std::vector<float> read_audio(const std::filesystem::path& path, int rate) {
  return read_audio(Utterance{.source = path}, rate);
}

}  // namespace etude
