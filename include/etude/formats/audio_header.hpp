// The length of a WAV or FLAC recording, from its header.
#pragma once

#include <filesystem>

#include "etude/core/error.hpp"

namespace etude {

/// The length of a WAV or FLAC file. Any other is an InputError.
double audio_seconds(const std::filesystem::path& path);

namespace detail {

class InputFile;
double audio_seconds(const InputFile& file);

}  // namespace detail
}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/formats/detail/audio_header_impl.hpp"
#endif
