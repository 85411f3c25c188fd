// Reads recordings of any rate and channel count. Not part of etude.hpp, since it needs libsndfile. M4A, AAC and WebM
// need etude/speech/ffmpeg.hpp too.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "etude/data/manifest.hpp"

namespace etude {

/// The mean of a file's channels, in [-1, 1], resampled to `rate` as torchaudio does. A file that is missing or
/// damaged, that cannot be read to its end, or whose channels cancel is an InputError.
inline std::vector<float> read_audio(const std::filesystem::path& path, int rate);

/// Reads an utterance, which may be a part of its recording, one channel, or a member of a shard. Throws as the
/// overload for a path does.
inline std::vector<float> read_audio(const Utterance& utterance, int rate);

/// The number of samples that `read_audio` gives, from the header alone where possible. Throws as `read_audio` does.
inline std::int64_t count_samples(const Utterance& utterance, int rate);

/// An utterance's length, in any format that `read_audio` reads, for `CorpusOptions::seconds_of`. Throws as
/// `read_audio`.
inline double seconds_of(const Utterance& utterance);

}  // namespace etude

#include "etude/speech/detail/audio_impl.hpp"
