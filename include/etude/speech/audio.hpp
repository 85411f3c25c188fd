// Reads recordings of any rate and channel count. Not part of etude.hpp, since it needs libsndfile.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "etude/data/manifest.hpp"

namespace etude {

/// The mean of a file's channels, in [-1, 1], at `rate`. A file that is missing or damaged, or that cannot be read to
/// its end, is an InputError.
inline std::vector<float> read_audio(const std::filesystem::path& path, int rate);

/// The same for an utterance, which may be a part of its recording, one channel, or a member of a shard. It throws as
/// that does.
inline std::vector<float> read_audio(const Utterance& utterance, int rate);

/// How many samples that gives, by the header alone where that says. It throws as `read_audio` does.
inline std::int64_t count_samples(const Utterance& utterance, int rate);

/// An utterance's length, in any format that libsndfile reads, for `CorpusOptions::seconds_of`. Throws as `read_audio`.
inline double seconds_of(const Utterance& utterance);

}  // namespace etude

#include "etude/speech/detail/audio_impl.hpp"
