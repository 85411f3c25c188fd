// Lets etude read M4A, AAC and WebM audio. Not part of etude.hpp, since it needs libavformat, libavcodec and libavutil
// of FFmpeg 5.1 or later.
#pragma once

#include "etude/speech/detail/ffmpeg_decoder.hpp"

namespace etude {

/// From now on, `read_audio` and all that is built on it read MP4, M4A, raw AAC, WebM and Matroska, in files, shards
/// and Parquet files. Call it before a corpus is opened. It also silences FFmpeg's log, which is one for the process.
///
/// The samples are those of the `ffmpeg` program of the same version, so the encoder's delay and edit lists are
/// applied. A part from later in a recording starts at the exact sample, but the noise that AAC synthesises may differ.
/// Of several sound tracks, the file's default is read. FFmpeg sees only the recording's bytes, and opens no file and
/// no URL. A file that is damaged or cut short is an InputError, but a live WebM recording does not state where it
/// ends.
inline void use_ffmpeg() {
  av_log_set_level(AV_LOG_QUIET);
  detail::open_media = [](const detail::InputFile& file, const char* demuxer) -> std::unique_ptr<detail::MediaDecoder> {
    return std::make_unique<detail::FfmpegDecoder>(file, demuxer);
  };
}

}  // namespace etude
