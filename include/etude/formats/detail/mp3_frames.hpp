// The length of an MP3 file, from its frames.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "etude/core/detail/bytes.hpp"
#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

/// The size of the ID3 tag that the bytes begin with; 0 if they begin with none.
inline std::uint64_t id3_size(std::string_view bytes) {
  if (bytes.size() < 10 || !bytes.starts_with("ID3")) {
    return 0;
  }
  std::uint64_t size = 0;
  for (const char byte : bytes.substr(6, 4)) {
    size = (size << 7U) | (static_cast<unsigned char>(byte) & 0x7fU);
  }
  return 10 + size;
}

/// Whether an MP3 file's first frame, which follows any ID3 tag, gives the number of frames.
inline bool has_xing_frame(const InputFile& file) {
  const std::string frame = file.read_up_to(id3_size(file.read_up_to(0, 10)), 86);
  return frame.find("Xing") != std::string::npos || frame.find("Info") != std::string::npos;
}

struct Mp3Frame {
  std::uint64_t bytes = 0;
  double seconds = 0;
};

/// The frame of layer II or III whose header the bytes begin with.
inline std::optional<Mp3Frame> mp3_frame(std::string_view head) {
  static constexpr std::array<std::array<unsigned, 15>, 3> kbit_per_second{{
      {0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320},   // MPEG 1, layer III
      {0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384},  // MPEG 1, layer II
      {0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160},       // MPEG 2 and 2.5
  }};
  if (head.size() < 4) {
    return std::nullopt;
  }
  const auto bits = [word = __builtin_bswap32(number_at<std::uint32_t>(head, 0))](unsigned lowest, unsigned count) {
    return (word >> lowest) & ((1U << count) - 1);
  };
  const unsigned version = bits(19, 2);  // 3 for MPEG 1, 2 for MPEG 2, and 0 for MPEG 2.5
  const unsigned layer = 4 - bits(17, 2);
  if (bits(21, 11) != 0x7ff || version == 1 || (layer != 2 && layer != 3) || bits(12, 4) % 15 == 0 ||
      bits(10, 2) == 3) {
    return std::nullopt;
  }
  const unsigned rate = std::array{44100U, 48000U, 32000U}.at(bits(10, 2)) / std::array{4U, 0U, 2U, 1U}.at(version);
  const unsigned samples = version == 3 || layer == 2 ? 1152 : 576;
  const unsigned kbit = kbit_per_second.at(version == 3 ? 3 - layer : 2).at(bits(12, 4));
  return Mp3Frame{(samples * 125 * kbit / rate) + bits(9, 1), static_cast<double>(samples) / rate};
}

/// The length of all frames, with the encoder's padding, whatever tags lie between them.
inline double mp3_seconds(const InputFile& file) {
  const std::string all = file.read(0, file.size(), "it");
  const std::string_view bytes = all;
  double seconds = 0;
  bool follows_frame = false;
  for (std::uint64_t place = 0; place < bytes.size();) {
    const std::string_view rest = bytes.substr(place);
    const std::optional<Mp3Frame> frame = mp3_frame(rest);
    // A picture in a tag may look like a header, but hardly like two in a row.
    follows_frame = frame && frame->bytes <= rest.size() && (follows_frame || mp3_frame(rest.substr(frame->bytes)));
    seconds += follows_frame ? frame->seconds : 0;
    place += follows_frame ? frame->bytes : std::max<std::uint64_t>(1, id3_size(rest));
  }
  return seconds;
}

}  // namespace etude::detail
