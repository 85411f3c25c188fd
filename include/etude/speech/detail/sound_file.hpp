// A recording that libsndfile has open.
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

#include "etude/data/manifest.hpp"
#include "etude/formats/detail/audio_containers.hpp"

namespace etude::detail {

/// libsndfile reads through this class, which can then correct a streamed WAV's size, and see how far libsndfile has
/// read.
class SoundFile {
 public:
  /// With `load`, the whole file is read now, in one call.
  SoundFile(const Utterance& utterance, bool load)
      : recording_(utterance.recording),
        file_(recording_ ? InputFile(utterance.source, std::string_view(*recording_))
                         : InputFile(existing(utterance.audio_path()), utterance.offset, utterance.bytes)),
        is_strict_(utterance.reader_version > 1) {
    if (load) {
      file_.load();
    }
    wav_ = try_wav_data(file_);
    if (is_strict_ && wav_) {
      require_readable_wav();
    }
    SF_VIRTUAL_IO io{.get_filelen = size, .seek = seek, .read = read, .write = nullptr, .tell = tell};
    static std::mutex mutex;  // libsndfile keeps the reason for a failed open in a global
    const std::scoped_lock lock(mutex);
    sound_.reset(sf_open_virtual(&io, SFM_READ, &info_, this));
    if (!sound_ && !file_.is_member() && !recording_) {  // a format without a header is known by its extension
      place_ = size(this);
      sound_.reset(sf_open(std::filesystem::absolute(file_.path()).c_str(), SFM_READ, &(info_ = {})));
    }
    if (!sound_) {
      if (const std::string_view format = foreign_audio_format(file_.read_up_to(0, 12)); !format.empty()) {
        refuse(concat("it is ", format, ", which etude does not read; ", kConvertToFlac));
      }
      refuse(concat(sf_strerror(nullptr), " Replace it with a WAV or FLAC file"));
    }
    if (info_.samplerate < 1000 || info_.samplerate > 1000000) {
      refuse(concat("its header gives a rate of ", info_.samplerate, " Hz; replace it"));
    }
  }

  SNDFILE* get() const { return sound_.get(); }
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

  static std::filesystem::path existing(const std::filesystem::path& path) {
    std::error_code code;
    if (const auto status = std::filesystem::status(path, code);
        std::filesystem::status_known(status) && !std::filesystem::is_regular_file(status)) {
      refuse(path, "there is no such file; correct the path");
    }
    return path;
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

  std::shared_ptr<const std::string> recording_;
  InputFile file_;
  /// Off for the rules of version 1, under which a stored run may have read a part of a recording.
  bool is_strict_;
  std::optional<WavData> wav_;
  sf_count_t place_ = 0;
  std::exception_ptr storage_failure_;
  SF_INFO info_{};
  std::unique_ptr<SNDFILE, int (*)(SNDFILE*)> sound_{nullptr, sf_close};
};

}  // namespace etude::detail
