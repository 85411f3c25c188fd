// Lists of noises and of room impulse responses.
#pragma once

#include <filesystem>
#include <vector>

#include "etude/data/sound.hpp"

namespace etude {

/// Reads a list without opening its recordings. Throws InputError, with the line, for what is malformed, and for a
/// command or a URL in a path's place. `path` is one of these:
///
/// - Kaldi's `noise_list` or `rir_list`, as RIRS_NOISES has them. `--probability` and `--bg-fg-type` apply. Rooms are
///   not matched, so `--room-linkage` does not. A relative path may also start at a folder that the list is in.
/// - Lhotse's recordings or cuts. A cut counts whole, whatever its supervisions.
/// - A file of ids and paths whose name ends in `.scp`, or a file of paths alone.
/// - Anything else that `read_manifest` reads, such as a Kaldi data folder. Transcripts are not needed.
/// - A folder of audio files, with its subfolders. A folder that has a `wav.scp`, a `noise_list` or a `rir_list` stands
///   for the recordings of this `kind` that are listed there, so RIRS_NOISES itself serves for both kinds.
std::vector<Sound> read_sound_list(const std::filesystem::path& path, SoundKind kind);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/sound_list_impl.hpp"
#endif
