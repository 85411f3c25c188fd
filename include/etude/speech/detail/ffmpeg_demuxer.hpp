// The packets of a recording's sound track, from FFmpeg's libavformat.
#pragma once

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
}

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <memory>
#include <new>
#include <span>
#include <string>

#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

/// Owns one of FFmpeg's objects, which `free` takes by the address of its pointer.
template <class Object, void (*free)(Object**)>
struct FfmpegDeleter {
  void operator()(Object* object) const { free(&object); }
};

template <class Object, void (*free)(Object**)>
using FfmpegPointer = std::unique_ptr<Object, FfmpegDeleter<Object, free>>;

template <class Object>
Object* allocated(Object* object) {
  if (object == nullptr) {
    throw std::bad_alloc();
  }
  return object;
}

/// FFmpeg reads through this class, and has no other way to reach a file or the network.
class FfmpegDemuxer {
 public:
  FfmpegDemuxer(const InputFile& file, const char* demuxer) : file_(file) {
    const AVInputFormat* container = av_find_input_format(demuxer);
    if (container == nullptr) {
      file_.fail(concat("this FFmpeg was built without the demuxer '", demuxer, "': install a whole FFmpeg"));
    }
    constexpr int buffer_bytes = 32768;
    io_.reset(allocated(avio_alloc_context(static_cast<unsigned char*>(allocated(av_malloc(buffer_bytes))),
                                           buffer_bytes, 0, this, read, nullptr, seek)));
    AVFormatContext* format = allocated(avformat_alloc_context());
    format->pb = io_.get();
    format->io_open = [](AVFormatContext* /*format*/, AVIOContext** /*io*/, const char* /*url*/, int /*flags*/,
                         AVDictionary** /*options*/) { return AVERROR(EPERM); };
    format->protocol_whitelist = av_strdup("none");
    check(avformat_open_input(&format, "", container, nullptr));  // which frees the context if it fails
    format_.reset(format);
    choose_track();
  }
  FfmpegDemuxer(const FfmpegDemuxer&) = delete;
  FfmpegDemuxer& operator=(const FfmpegDemuxer&) = delete;

  const AVStream& track() const { return *track_; }

  /// Null at the end. The packet lasts until the next call.
  const AVPacket* next() {
    do {
      av_packet_unref(packet_.get());
      const int status = av_read_frame(format_.get(), packet_.get());
      check(status == AVERROR_EOF ? 0 : status);
      if (status == AVERROR_EOF) {
        return nullptr;
      }
    } while (packet_->stream_index != track_->index || packet_->size == 0);
    file_.expect((packet_->flags & AV_PKT_FLAG_CORRUPT) == 0, "its sound");
    return packet_.get();
  }

  /// Throws for a negative status of FFmpeg's. A failure of the storage is no fault of the recording's.
  void check(int status) const {
    if (failure_) {
      std::rethrow_exception(failure_);
    }
    if (status < 0) {
      std::array<char, AV_ERROR_MAX_STRING_SIZE> text{};
      av_strerror(status, text.data(), text.size());
      file_.fail(concat("FFmpeg cannot read it (", text.data(), "); copy it again, or take it out of the manifest"));
    }
  }

 private:
  void choose_track() {
    const auto is_default = [](const AVStream* one) { return (one->disposition & AV_DISPOSITION_DEFAULT) != 0; };
    for (AVStream* stream : std::span(format_->streams, format_->nb_streams)) {
      stream->discard = AVDISCARD_ALL;
      if (stream->codecpar->codec_type == AVMEDIA_TYPE_AUDIO &&
          (track_ == nullptr || (is_default(stream) && !is_default(track_)))) {
        track_ = stream;
      }
    }
    if (track_ == nullptr) {
      file_.fail("it has no sound track; replace it, or take it out of the manifest");
    }
    track_->discard = AVDISCARD_DEFAULT;
  }

  static int read(void* self, std::uint8_t* target, int most) {
    FfmpegDemuxer& demuxer = *static_cast<FfmpegDemuxer*>(self);
    const auto size = static_cast<std::int64_t>(demuxer.file_.size());
    const std::int64_t count = std::min<std::int64_t>(most, size - demuxer.place_);
    if (count <= 0) {
      return AVERROR_EOF;
    }
    try {
      demuxer.file_.read_into(target, demuxer.place_, count);
    } catch (const Error&) {
      demuxer.failure_ = std::current_exception();  // nothing may be thrown through C
      return AVERROR(EIO);
    }
    demuxer.place_ += count;
    return static_cast<int>(count);
  }

  /// FFmpeg turns every other seek into one from the start.
  static std::int64_t seek(void* self, std::int64_t offset, int whence) {
    FfmpegDemuxer& demuxer = *static_cast<FfmpegDemuxer*>(self);
    if (whence == AVSEEK_SIZE) {
      return static_cast<std::int64_t>(demuxer.file_.size());
    }
    if (whence != SEEK_SET || offset < 0) {
      return AVERROR(EINVAL);
    }
    return demuxer.place_ = offset;
  }

  static void free_io(AVIOContext** io) {
    av_free((*io)->buffer);  // FFmpeg may have replaced the buffer that it was given
    avio_context_free(io);
  }

  const InputFile& file_;
  std::int64_t place_ = 0;
  std::exception_ptr failure_;
  FfmpegPointer<AVIOContext, free_io> io_;
  FfmpegPointer<AVFormatContext, avformat_close_input> format_;
  FfmpegPointer<AVPacket, av_packet_free> packet_{allocated(av_packet_alloc())};
  AVStream* track_ = nullptr;
};

}  // namespace etude::detail
