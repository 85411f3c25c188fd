// Decodes a recording's sound track with FFmpeg's libavcodec.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "etude/formats/detail/media_decoder.hpp"
#include "etude/speech/detail/ffmpeg_demuxer.hpp"

namespace etude::detail {

/// The frames in an Opus packet, at 48 kHz, by its first two bytes (RFC 6716, section 3.1).
inline std::int64_t opus_frames(const AVPacket& packet) {
  constexpr std::array silk{480, 960, 1920, 2880};
  const unsigned configuration = packet.data[0] >> 3U;
  std::int64_t each = 120U << (configuration % 4);
  if (configuration < 16) {
    each = silk.at(configuration % (configuration < 12 ? 4 : 2));
  }
  const unsigned code = packet.data[0] & 3U;
  if (code == 3) {
    return packet.size > 1 ? each * (packet.data[1] & 0x3fU) : 0;
  }
  return code == 0 ? each : 2 * each;
}

/// A place is a count of decoded frames, as in the `ffmpeg` program's output. Timestamps are not used, since WebM
/// rounds them to milliseconds, and recorders leave gaps between them.
class FfmpegDecoder final : public MediaDecoder {
 public:
  FfmpegDecoder(const InputFile& file, const char* demuxer) : file_(file), demuxer_(file, demuxer) {
    const AVStream& track = demuxer_.track();
    const AVCodec* codec = avcodec_find_decoder(track.codecpar->codec_id);
    if (codec == nullptr) {
      file_.fail(concat("this FFmpeg cannot decode its sound (", avcodec_get_name(track.codecpar->codec_id),
                        "); replace it with a WAV or FLAC file"));
    }
    codec_.reset(allocated(avcodec_alloc_context3(codec)));
    demuxer_.check(avcodec_parameters_to_context(codec_.get(), track.codecpar));
    codec_->pkt_timebase = track.time_base;
    demuxer_.check(avcodec_open2(codec_.get(), codec, nullptr));
    if (!decode_block()) {  // only the sound itself shows the true rate and channels
      file_.fail("its sound track is empty; replace it, or take it out of the manifest");
    }
  }

  int rate() const override { return rate_; }
  int channels() const override { return channels_; }

  std::int64_t skip_to(std::int64_t frame) override {
    place_ = frame;
    has_frame();
    return place_ = std::min(place_, end_);
  }

  std::int64_t read(float* samples, std::int64_t frames) override {
    std::int64_t done = 0;
    while (done < frames && has_frame()) {
      const std::int64_t count = std::min(frames - done, end_ - place_);
      std::copy_n(block_.end() - ((end_ - place_) * channels_), count * channels_, samples + (done * channels_));
      place_ += count;
      done += count;
    }
    return done;
  }

 private:
  /// Decodes until the block holds the frame at `place_`.
  bool has_frame() {
    while (place_ >= end_) {
      if (!decode_block()) {
        return false;
      }
    }
    return true;
  }

  bool decode_block() {
    int status = 0;
    while ((status = avcodec_receive_frame(codec_.get(), frame_.get())) == AVERROR(EAGAIN)) {
      send_packet();
    }
    if (status == AVERROR_EOF) {
      return false;
    }
    demuxer_.check(status);
    if (rate_ == 0) {
      rate_ = frame_->sample_rate;
      channels_ = frame_->ch_layout.nb_channels;
    }
    if (frame_->sample_rate != rate_ || frame_->ch_layout.nb_channels != channels_) {
      file_.fail("its rate or its channels change along the way; convert it with `ffmpeg -i IN OUT.flac`");
    }
    convert();
    end_ += frame_->nb_samples;
    is_steady_ = frame_->nb_samples == sent_frames_;
    return true;
  }

  /// Packets that end over a second before `place_` are only counted. That second lets the decoder settle again.
  void send_packet() {
    const AVPacket* packet = demuxer_.next();
    for (; packet != nullptr && is_steady_; packet = demuxer_.next()) {
      const std::int64_t frames = plain_frames(*packet);
      if (frames == 0 || end_ + frames + rate_ > place_) {
        break;
      }
      end_ += frames;
    }
    is_steady_ = false;
    demuxer_.check(avcodec_send_packet(codec_.get(), packet));
    sent_frames_ = packet != nullptr ? plain_frames(*packet) : 0;
  }

  /// The frames that a packet gives; 0 if only decoding can tell, as for a packet that the container trims.
  std::int64_t plain_frames(const AVPacket& packet) const {
    constexpr int usac = 41;  // the profile of AAC whose packets cannot be decoded alone
    if (packet.side_data_elems > 0 || (packet.flags & AV_PKT_FLAG_DISCARD) != 0) {
      return 0;
    }
    if (codec_->codec_id == AV_CODEC_ID_AAC && codec_->profile != usac) {
      return codec_->frame_size;
    }
    return codec_->codec_id == AV_CODEC_ID_OPUS ? opus_frames(packet) : 0;
  }

  void convert() {
    switch (av_get_packed_sample_fmt(static_cast<AVSampleFormat>(frame_->format))) {
      case AV_SAMPLE_FMT_FLT:
        interleave<float>(1, 0);
        break;
      case AV_SAMPLE_FMT_DBL:
        interleave<double>(1, 0);
        break;
      case AV_SAMPLE_FMT_U8:
        interleave<std::uint8_t>(0x1p-7F, -1);
        break;
      case AV_SAMPLE_FMT_S16:
        interleave<std::int16_t>(0x1p-15F, 0);
        break;
      case AV_SAMPLE_FMT_S32:
        interleave<std::int32_t>(0x1p-31F, 0);
        break;
      default:
        file_.fail("its samples are of an unknown type; convert it with `ffmpeg -i IN OUT.flac`");
    }
  }

  template <class Sample>
  void interleave(float scale, float shift) {
    const bool is_planar = av_sample_fmt_is_planar(static_cast<AVSampleFormat>(frame_->format)) != 0;
    block_.resize(static_cast<std::size_t>(frame_->nb_samples) * channels_);
    for (std::int64_t channel = 0; channel < channels_; ++channel) {
      const auto* plane = reinterpret_cast<const Sample*>(frame_->extended_data[is_planar ? channel : 0]);
      for (std::int64_t frame = 0; frame < frame_->nb_samples; ++frame) {
        const std::int64_t at = (frame * channels_) + channel;
        block_[at] = (static_cast<float>(plane[is_planar ? frame : at]) * scale) + shift;
      }
    }
  }

  const InputFile& file_;
  FfmpegDemuxer demuxer_;
  FfmpegPointer<AVCodecContext, avcodec_free_context> codec_;
  FfmpegPointer<AVFrame, av_frame_free> frame_{allocated(av_frame_alloc())};
  int rate_ = 0;
  int channels_ = 0;
  /// The frames that were decoded last, which end at `end_`.
  std::vector<float> block_;
  std::int64_t end_ = 0;
  /// The frame that is read next.
  std::int64_t place_ = 0;
  /// `plain_frames` of the last packet that was decoded, and whether it gave that many, so that no trimming is pending.
  std::int64_t sent_frames_ = 0;
  bool is_steady_ = false;
};

}  // namespace etude::detail
