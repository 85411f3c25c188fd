// The length of a WAV or FLAC recording, from its header.
#pragma once

#include <filesystem>

#include "etude/formats/detail/audio_containers.hpp"

namespace etude {

/// The length of a WAV or FLAC file. Throws InputError for any other file.
inline double audio_seconds(const std::filesystem::path& path) {
  return detail::audio_seconds(detail::InputFile(path));
}

}  // namespace etude
