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

#include "asr/resample.hpp"
#include "etude/core/error.hpp"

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

}  // namespace

std::vector<float> read_audio(const std::filesystem::path& path, int rate) {
  SF_INFO info{};
  const Sound sound = open_sound(path, info);
  if (info.samplerate < 1000 || info.samplerate > 1000000) {
    refuse(path, "its header gives a rate of " + std::to_string(info.samplerate) + " Hz; replace it");
  }
  constexpr sf_count_t block_frames = 4096;
  std::vector<float> block(block_frames * info.channels);
  std::vector<float> mono;
  while (const sf_count_t frames = sf_readf_float(sound.get(), block.data(), block_frames)) {
    for (auto frame = block.begin(); frame != block.begin() + (frames * info.channels); frame += info.channels) {
      mono.push_back(std::accumulate(frame, frame + info.channels, 0.0F) / static_cast<float>(info.channels));
    }
  }
  if ((info.frames != SF_COUNT_MAX && std::ssize(mono) < info.frames) || is_cut_short(sound.get())) {
    refuse(path, "it ends before its header says; copy it again, or take it out of the manifest");
  }
  if (!std::ranges::all_of(mono, [](float sample) { return std::isfinite(sample); })) {
    refuse(path, "it has samples that are not finite; replace it, or take it out of the manifest");
  }
  return resample(mono, info.samplerate, rate);
}

}  // namespace asr
