// Reads recordings of any rate and channel count.
#pragma once

#include <filesystem>
#include <vector>

namespace asr {

/// The mean of a file's channels, in [-1, 1], at `rate`. A missing or damaged file is an InputError.
std::vector<float> read_audio(const std::filesystem::path& path, int rate);

}  // namespace asr
