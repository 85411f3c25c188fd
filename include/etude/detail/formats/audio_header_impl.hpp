// The definitions for etude/formats/audio_header.hpp.
#pragma once

#include "etude/core/version.hpp"
#include "etude/detail/core/bytes.hpp"
#include "etude/detail/formats/input_file.hpp"
#include "etude/formats/audio_header.hpp"

namespace etude {

namespace detail {

inline double wav_seconds(const InputFile& file) {
  constexpr int most_chunks = 256;
  double bytes_per_second = 0;
  std::uint64_t place = 12;
  for (int chunk = 0; chunk < most_chunks; ++chunk) {
    const std::string head = file.read(place, 8, "its header");
    const std::uint64_t size = number_at<std::uint32_t>(head, 4);
    place += head.size();
    if (head.starts_with("fmt ")) {
      bytes_per_second = number_at<std::uint32_t>(file.read(place, 12, "its header"), 8);
    } else if (head.starts_with("data") && bytes_per_second > 0) {
      // A program that wrote to a pipe could not know the size, and RF64 keeps it elsewhere.
      const bool unknown = size >= 0x7fff0000;
      return static_cast<double>(unknown ? file.size() - place : size) / bytes_per_second;
    }
    place += size + (size % 2);
  }
  file.fail("its header has no sound in it: convert it again");
}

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

}  // namespace detail

ETUDE_INLINE double audio_seconds(const std::filesystem::path& path) {
  const detail::InputFile file(path);
  const std::string magic = file.read(0, 12, "its header");
  if ((magic.starts_with("RIFF") || magic.starts_with("RF64")) && magic.ends_with("WAVE")) {
    return detail::wav_seconds(file);
  }
  if (!magic.starts_with("fLaC")) {
    file.fail("it is neither WAV nor FLAC, so its length is not known: put that in the manifest, or convert it");
  }
  return detail::flac_seconds(file);
}

}  // namespace etude
