#include "asr/audio.hpp"

#include <sndfile.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <memory>
#include <mutex>
#include <numeric>
#include <sstream>
#include <string>

#include "etude/data/resample.hpp"
#include "etude/formats/audio_header.hpp"

namespace asr {
namespace {

using Sound = std::unique_ptr<SNDFILE, int (*)(SNDFILE*)>;

[[noreturn]] void refuse(const std::filesystem::path& path, const std::string& problem) {
  throw etude::InputError("cannot read the audio " + path.string() + ": " + problem);
}

Sound open_sound(const std::filesystem::path& path, SF_INFO& info) {
  std::error_code code;
  if (!std::filesystem::is_regular_file(path, code)) {
    refuse(path, "there is no such file; correct the path");
  }
  static std::mutex mutex;  // libsndfile keeps the reason for a failed open in a global
  const std::scoped_lock lock(mutex);
  Sound sound(sf_open(std::filesystem::absolute(path).c_str(), SFM_READ, &info), sf_close);
  if (!sound) {
    refuse(path, std::string(sf_strerror(nullptr)) + " Replace it with a WAV or FLAC file");
  }
  return sound;
}

/// libsndfile reads a WAV file that was cut short as if it were whole, and says so only in its log.
bool is_cut_short(SNDFILE* sound) {
  std::array<char, 4096> log{};
  sf_command(sound, SFC_GET_LOG_INFO, log.data(), log.size());
  std::istringstream lines(log.data());
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("data : ") && line.find("(should be") != std::string::npos) {
      // A program that wrote to a pipe could not know the size, and left one near the largest.
      return std::stoll(line.substr(7)) < 0x7fff0000;
    }
  }
  return false;
}

/// The first of an utterance's samples in its recording, and how many there are.
std::pair<sf_count_t, sf_count_t> range_of(const etude::Utterance& utterance, const SF_INFO& info,
                                           const std::filesystem::path& path) {
  constexpr double slack = 0.5;  // as Kaldi allows
  if (info.samplerate < 1000 || info.samplerate > 1000000) {
    refuse(path, "its header gives a rate of " + std::to_string(info.samplerate) + " Hz; replace it");
  }
  if (utterance.channel >= info.channels) {
    refuse(path, "it has no channel " + std::to_string(*utterance.channel) + "; correct the manifest");
  }
  const double seconds = static_cast<double>(info.frames) / info.samplerate;
  if (utterance.start > seconds || utterance.start + utterance.duration.value_or(0) > seconds + slack) {
    refuse(path, "it ends at " + std::to_string(seconds) + " s, before the utterance does; correct the manifest");
  }
  const sf_count_t first = std::llround(utterance.start * info.samplerate);
  const sf_count_t left = info.frames - first;
  return {first,
          utterance.duration ? std::min<sf_count_t>(left, std::llround(*utterance.duration * info.samplerate)) : left};
}

}  // namespace

std::int64_t count_samples(const etude::Utterance& utterance, int rate) {
  SF_INFO info{};
  const std::filesystem::path path = utterance.audio_path();
  const Sound sound = open_sound(path, info);
  if (is_cut_short(sound.get())) {  // its length stays what it was, so that a resumed run has the same batches
    info.frames = std::llround(etude::audio_seconds(path) * info.samplerate);
  } else if (info.frames == SF_COUNT_MAX) {
    return std::ssize(read_audio(utterance, rate));
  }
  return ((range_of(utterance, info, path).second * rate) + info.samplerate - 1) / info.samplerate;
}

std::vector<float> read_audio(const etude::Utterance& utterance, int rate) {
  SF_INFO info{};
  const std::filesystem::path path = utterance.audio_path();
  const Sound sound = open_sound(path, info);
  const auto [first, count] = range_of(utterance, info, path);
  const bool found = first == 0 || sf_seek(sound.get(), first, SEEK_SET) == first;
  constexpr sf_count_t block_frames = 4096;
  std::vector<float> block(block_frames * info.channels);
  std::vector<float> mono;
  while (const sf_count_t frames =
             sf_readf_float(sound.get(), block.data(), std::min(block_frames, count - std::ssize(mono)))) {
    for (auto frame = block.begin(); frame != block.begin() + (frames * info.channels); frame += info.channels) {
      mono.push_back(utterance.channel
                         ? frame[*utterance.channel]
                         : std::accumulate(frame, frame + info.channels, 0.0F) / static_cast<float>(info.channels));
    }
  }
  if (!found || (info.frames != SF_COUNT_MAX && std::ssize(mono) < count) || is_cut_short(sound.get())) {
    refuse(path, "it ends before its header says; copy it again, or take it out of the manifest");
  }
  if (!std::ranges::all_of(mono, [](float sample) { return std::isfinite(sample); })) {
    refuse(path, "it has samples that are not finite; replace it, or take it out of the manifest");
  }
  return etude::resample(mono, info.samplerate, rate);
}

std::vector<float> read_audio(const std::filesystem::path& path, int rate) {
  return read_audio(etude::Utterance{.source = path}, rate);
}

}  // namespace asr
