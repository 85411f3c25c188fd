// A recording that libsndfile has open, or else FFmpeg.
#pragma once

#include <sndfile.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "etude/data/detail/parquet_source.hpp"
#include "etude/formats/detail/audio_containers.hpp"
#include "etude/formats/detail/media_decoder.hpp"

namespace etude::detail {

/// libsndfile reads through this class, which can then correct a streamed WAV's size, and see how far libsndfile has
/// read.
class SoundFile {
 public:
  /// With `load`, the whole file is read now, in one call.
  SoundFile(const Utterance& utterance, bool load)
      : file_(open_existing(utterance)), is_strict_(utterance.reader_version > 1) {
    if (load) {
      file_.load();
    }
    wav_ = try_wav_data(file_);
    if (is_strict_ && wav_) {
      require_readable_wav();
    }
    if (const std::string fault = open_with_sndfile(); !sound_) {
      open_with_ffmpeg(fault);
    }
    if (info_.samplerate < 1000 || info_.samplerate > 1000000) {
      refuse(concat("its header gives a rate of ", info_.samplerate, " Hz; replace it"));
    }
  }

  /// Call it before reading. Gives whether the frame has been reached.
  bool skip_to(sf_count_t frame) {
    return (media_ ? media_->skip_to(frame) : sf_seek(sound_.get(), frame, SEEK_SET)) == frame;
  }

  /// Writes up to `frames` interleaved frames, and gives their number.
  sf_count_t read_frames(float* samples, sf_count_t frames) {
    return media_ ? media_->read(samples, frames) : sf_readf_float(sound_.get(), samples, frames);
  }

  const SF_INFO& info() const { return info_; }
  bool is_cut_short() const { return detail::is_cut_short(file_); }
  bool is_mp3() const { return container() == kMpegFormat; }
  /// Where the length is unknown, `info().frames` is a guess, or the largest number.
  bool knows_length() const { return info_.frames != SF_COUNT_MAX && (!is_mp3() || has_xing_frame(file_)); }

  /// The length that a WAV file's header gives, even if the file has been cut short.
  std::optional<double> wav_seconds() const {
    if (!wav_) {
      return std::nullopt;
    }
    return is_strict_ ? wav_->seconds() : wav_->seconds_by_byte_rate();
  }

  /// Call this after reading all that libsndfile gives, which is `frames`. libsndfile stops at a guessed length in an
  /// MP3 file without a Xing frame, and after the first of several streams.
  bool has_unread_sound(sf_count_t frames) const {
    if (media_) {
      return media_->skip_to(frames + 1) > frames;
    }
    const auto place = static_cast<std::uint64_t>(place_);
    if (is_mp3() && is_strict_) {
      // A Xing frame holds no sound, and tells the decoder to drop the encoder's delay and padding.
      const sf_count_t dropped = has_xing_frame(file_) ? 4 * 1152 : 2 * 1152;
      return mp3_seconds(file_) * info_.samplerate > static_cast<double>(frames + dropped);
    }
    if (is_mp3()) {
      constexpr std::uint64_t longest_frame = 1441;  // the last may be padding, and tags may follow it
      return place + longest_frame + 128 < file_.size() && file_.read(place, 1, "a frame") == "\xff";
    }
    if (container() == SF_FORMAT_FLAC) {
      return is_strict_ && has_second_flac_stream(file_, place);
    }
    return container() == SF_FORMAT_OGG && has_second_ogg_stream(file_);
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    require_working_storage();
    refuse(file_.name(), problem);
  }

  /// A read that has failed is no fault of the recording's, so the run must not skip the recording.
  void require_working_storage() const {
    if (storage_failure_) {
      std::rethrow_exception(storage_failure_);
    }
  }

 private:
  static constexpr unsigned kMpegFormat = 0x230000;  // SF_FORMAT_MPEG, which came with libsndfile 1.1

  unsigned container() const { return static_cast<unsigned>(info_.format) & SF_FORMAT_TYPEMASK; }

  /// Gives the reason for a failure.
  std::string open_with_sndfile() {
    SF_VIRTUAL_IO io{.get_filelen = size, .seek = seek, .read = read, .write = nullptr, .tell = tell};
    static std::mutex mutex;  // libsndfile keeps the reason for a failed open in a global
    const std::scoped_lock lock(mutex);
    sound_.reset(sf_open_virtual(&io, SFM_READ, &info_, this));
    // A format without a header is known by its extension.
    if (!sound_ && !file_.is_member() && file_.descriptor() >= 0 && !(is_strict_ && media_container(file_))) {
      place_ = size(this);
      sound_.reset(sf_open(std::filesystem::absolute(file_.path()).c_str(), SFM_READ, &(info_ = {})));
    }
    return sound_ ? "" : sf_strerror(nullptr);
  }

  void open_with_ffmpeg(const std::string& sndfile_fault) {
    require_working_storage();
    const std::optional<MediaContainer> container = media_container(file_);
    const std::string_view format = container ? container->name : foreign_audio_format(file_.read_up_to(0, 12));
    if (format.empty()) {
      refuse(sndfile_fault + " Replace it with a WAV or FLAC file");
    }
    if (!container || !is_strict_) {  // a stored run of version 1 has left such recordings out
      refuse(concat("it is ", format, ", which etude does not read; ", kConvertToFlac));
    }
    const OpenMedia open = open_media;
    if (open == nullptr) {
      refuse(concat("it is ", format, ", which needs FFmpeg's libraries: call etude::use_ffmpeg from ",
                    "etude/speech/ffmpeg.hpp, build etude-asr where they are installed, or ", kConvertToFlac));
    }
    container->require_whole(file_);
    // These containers state no length to the sample, so a first decoder counts through the packets.
    const sf_count_t frames = open(file_, container->demuxer)->skip_to(SF_COUNT_MAX);
    media_ = open(file_, container->demuxer);
    info_ = {};
    info_.frames = frames;
    info_.samplerate = media_->rate();
    info_.channels = media_->channels();
  }

  void require_readable_wav() const {
    if (wav_->coding.tag == WavCoding::kMp3) {
      refuse(concat("it is MP3 inside a WAV file, which etude does not read; ", kConvertToFlac));
    }
    if (has_sound_after(file_, *wav_)) {
      refuse("it has more sound than its header says; convert it with `ffmpeg -ignore_length 1 -i IN OUT.flac`");
    }
  }

  [[noreturn]] static void refuse(const std::filesystem::path& path, const std::string& problem) {
    throw InputError("cannot read the audio " + path.string() + ": " + problem);
  }

  static InputFile open_existing(const Utterance& utterance) {
    if (!utterance.recording) {
      const std::filesystem::path path = utterance.audio_path();
      std::error_code code;
      if (const auto status = std::filesystem::status(path, code);
          std::filesystem::status_known(status) && !std::filesystem::is_regular_file(status)) {
        refuse(path, "there is no such file; correct the path");
      }
    }
    return open_source(utterance);
  }

  static sf_count_t size(void* self) { return static_cast<sf_count_t>(static_cast<SoundFile*>(self)->file_.size()); }
  static sf_count_t tell(void* self) { return static_cast<SoundFile*>(self)->place_; }

  static sf_count_t seek(sf_count_t offset, int whence, void* self) {
    const sf_count_t base = whence == SEEK_CUR ? tell(self) : 0;
    const sf_count_t place = offset + (whence == SEEK_END ? size(self) : base);
    return place < 0 ? -1 : static_cast<SoundFile*>(self)->place_ = place;
  }

  static sf_count_t read(void* target, sf_count_t count, void* self) {
    SoundFile& sound = *static_cast<SoundFile*>(self);
    count = std::max<sf_count_t>(0, std::min(count, size(self) - sound.place_));
    try {
      sound.file_.read_into(target, sound.place_, count);
    } catch (const InputError&) {
      return 0;  // nothing may be thrown through C; the caller finds the recording short
    } catch (const Error&) {
      sound.storage_failure_ = std::current_exception();
      return 0;
    }
    // libsndfile believes a size of 0, but reads to the file's end if the size is the largest number.
    for (sf_count_t back = 1; back <= 4 && sound.wav_ && sound.wav_->size_is_zero; ++back) {
      if (const sf_count_t at = static_cast<sf_count_t>(sound.wav_->offset) - back - sound.place_;
          at >= 0 && at < count) {
        static_cast<char*>(target)[at] = '\xff';
      }
    }
    sound.place_ += count;
    return count;
  }

  InputFile file_;
  /// Off for the rules of version 1, under which a stored run may have read a part of a recording.
  bool is_strict_;
  std::optional<WavData> wav_;
  sf_count_t place_ = 0;
  std::exception_ptr storage_failure_;
  SF_INFO info_{};
  std::unique_ptr<SNDFILE, int (*)(SNDFILE*)> sound_{nullptr, sf_close};
  std::unique_ptr<MediaDecoder> media_;
};

}  // namespace etude::detail
