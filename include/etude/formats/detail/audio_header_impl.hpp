// The definitions for etude/formats/audio_header.hpp.
#pragma once

#include "etude/core/version.hpp"
#include "etude/formats/audio_header.hpp"
#include "etude/formats/detail/audio_containers.hpp"
#include "etude/formats/detail/input_file.hpp"

namespace etude {

namespace detail {

inline double flac_seconds(const InputFile& file) {
  std::uint64_t bits = 0;  // 20 for the rate, 8 for the channels and the depth, and 36 for the number of samples
  for (const char byte : file.read(18, 8, "its header")) {
    bits = (bits << 8U) | static_cast<unsigned char>(byte);
  }
  const std::uint64_t rate = bits >> 44U;
  const std::uint64_t samples = bits & ((std::uint64_t{1} << 36U) - 1);
  if (rate == 0 || samples == 0) {
    file.fail("its header does not give its length: encode it again, into a file instead of a pipe");
  }
  return static_cast<double>(samples) / static_cast<double>(rate);
}

ETUDE_INLINE double audio_seconds(const InputFile& file) {
  const std::string magic = file.read(0, 12, "its header");
  if (is_wav(magic)) {
    const WavData data = wav_data(file);
    return static_cast<double>(data.bytes) / data.bytes_per_second;
  }
  if (!magic.starts_with("fLaC")) {
    file.fail("it is neither WAV nor FLAC, so its length is not known: put that in the manifest, or convert it");
  }
  return flac_seconds(file);
}

}  // namespace detail

ETUDE_INLINE double audio_seconds(const std::filesystem::path& path) {
  return detail::audio_seconds(detail::InputFile(path));
}

}  // namespace etude
