// The definitions for etude/speech/audio.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "etude/data/resample.hpp"
#include "etude/speech/audio.hpp"
#include "etude/speech/detail/sound_file.hpp"

namespace etude {

namespace detail {

inline constexpr const char* kMp3Advice =
    "an MP3 file does not give its length if it was joined from several, or has a varying bit rate and no Xing frame: "
    "convert it to FLAC, with `ffmpeg -i IN OUT.flac`";

/// The first of an utterance's samples in a recording of `frames`, and how many there are.
inline std::pair<sf_count_t, sf_count_t> range_of(const Utterance& utterance, const SoundFile& sound,
                                                  sf_count_t frames) {
  constexpr double overshoot = 0.5;  // as Kaldi allows
  constexpr double rounding = 0.1;
  const int rate = sound.info().samplerate;
  if (utterance.channel >= sound.info().channels) {
    sound.refuse(concat("it has no channel ", utterance.channel.value_or(0), "; correct the manifest"));
  }
  const double seconds = static_cast<double>(frames) / rate;
  const bool to_end = !utterance.duration || (utterance.rounded_duration && *utterance.duration > seconds - rounding);
  const double duration = utterance.duration && !to_end ? *utterance.duration : 0;
  if (utterance.start > seconds || utterance.start + duration > seconds + overshoot) {
    sound.refuse(concat("it ends at ", seconds, " s, before the utterance does; correct the manifest",
                        sound.is_mp3() ? concat(". If that is right, note that ", kMp3Advice) : ""));
  }
  const sf_count_t first = std::llround(utterance.start * rate);
  return {first, to_end ? frames - first : std::min<sf_count_t>(frames - first, std::llround(duration * rate))};
}

inline double add_square(double sum, double sample) { return sum + (sample * sample); }

/// Refuses a recording whose sound is lost when its channels become one. `energy` is the sum of the squares of all
/// channels' samples.
inline void require_sound_kept(const SoundFile& sound, const Utterance& utterance, const std::vector<float>& mono,
                               double energy) {
  const double channels = sound.info().channels;
  const double kept = std::accumulate(mono.begin(), mono.end(), 0.0, add_square);
  constexpr const char* fix = "; keep one channel, as with `ffmpeg -i IN -af 'pan=mono|c0=c1' OUT.flac`";
  // The mean of channels that have nothing in common keeps energy / channels^2.
  if (!utterance.channel && kept < 0.02 * energy / (channels * channels)) {
    sound.refuse(concat("its channels cancel each other, so their mean is next to silent", fix));
  }
  if (utterance.channel == 0 && kept == 0 && energy > 0 && !utterance.target.empty()) {
    sound.refuse(concat("its channel 0, which is the one that is read, is silent, and another is not", fix));
  }
}

/// Up to `count` frames from the present place: one channel, or the mean of all. A header may claim any count, so
/// memory is taken as the frames arrive.
inline std::vector<float> read_mono(const SoundFile& sound, sf_count_t count, const Utterance& utterance) {
  const std::optional<int> channel = utterance.channel;
  double energy = 0;
  constexpr sf_count_t block_frames = 4096;
  const int channels = sound.info().channels;
  std::vector<float> block(block_frames * channels);
  std::vector<float> mono;
  mono.reserve(std::clamp<sf_count_t>(count, 0, 1U << 20U));
  while (const sf_count_t frames =
             sf_readf_float(sound.get(), block.data(), std::min(block_frames, count - std::ssize(mono)))) {
    if (channels == 1) {
      mono.insert(mono.end(), block.begin(), block.begin() + frames);
      continue;
    }
    energy = std::accumulate(block.begin(), block.begin() + (frames * channels), energy, add_square);
    for (auto frame = block.begin(); frame != block.begin() + (frames * channels); frame += channels) {
      mono.push_back(channel ? frame[*channel]
                             : std::accumulate(frame, frame + channels, 0.0F) / static_cast<float>(channels));
    }
  }
  if (channels > 1 && utterance.reader_version > 1) {
    require_sound_kept(sound, utterance, mono, energy);
  }
  return mono;
}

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
  if (utterance.kind != SourceKind::audio) {
    throw InputError(utterance.where() + " has features, and no audio: read it with read_features");
  }
  const detail::SoundFile sound(utterance, utterance.is_read_whole({}));
  const SF_INFO& info = sound.info();
  constexpr const char* cut_short = "it ends before its header says; copy it again, or take it out of the manifest";
  if (sound.is_cut_short()) {
    sound.refuse(cut_short);
  }
  const auto [first, count] = detail::range_of(utterance, sound, info.frames);
  const bool found = first == 0 || sf_seek(sound.get(), first, SEEK_SET) == first;
  std::vector<float> mono = detail::read_mono(sound, count, utterance);
  sound.require_working_storage();
  if (!found || (std::ssize(mono) < count && sound.knows_length())) {
    sound.refuse(cut_short);
  }
  if (!sound.knows_length()) {  // the length is known now
    detail::range_of(utterance, sound, first + std::ssize(mono));
  }
  const bool at_end = first + count == info.frames || (utterance.reader_version > 1 && std::ssize(mono) < count);
  if (at_end && sound.has_unread_sound(first + std::ssize(mono))) {
    sound.refuse(sound.is_mp3()
                     ? detail::kMp3Advice
                     : "it has several streams in a row, and only the first can be read: convert it to FLAC");
  }
  if (!std::ranges::all_of(mono, [](float sample) { return std::isfinite(sample); })) {
    sound.refuse("it has samples that are not finite; replace it, or take it out of the manifest");
  }
  if (info.samplerate == rate) {
    return mono;
  }
  return resample(mono, info.samplerate, rate, utterance.reader_version > 1 ? kTorchaudioFilter : ResampleOptions{});
}

inline double seconds_of(const Utterance& utterance) {
  constexpr int rate = 16000;
  return static_cast<double>(count_samples(utterance, rate)) / rate;
}

inline std::vector<float> read_audio(const std::filesystem::path& path, int rate) {
  return read_audio(Utterance{.source = path}, rate);
}

}  // namespace etude
