// What the rest of the library needs of M4A, AAC and WebM files, without FFmpeg's headers. etude/speech/ffmpeg.hpp
// provides the decoder.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

/// One recording. A frame is one sample of each channel. A damaged recording throws Damaged.
class MediaDecoder {
 public:
  virtual ~MediaDecoder() = default;
  virtual int rate() const = 0;
  virtual int channels() const = 0;
  /// Goes forward to a frame, or to the end if that comes first. Gives the frame that is next.
  virtual std::int64_t skip_to(std::int64_t frame) = 0;
  /// Writes up to `frames` interleaved frames, and gives their number; fewer only at the end.
  virtual std::int64_t read(float* samples, std::int64_t frames) = 0;
};

/// The file must outlive the decoder. `demuxer` is FFmpeg's name for the container.
using OpenMedia = std::unique_ptr<MediaDecoder> (*)(const InputFile& file, const char* demuxer);

/// Null until `use_ffmpeg` has been called.
inline std::atomic<OpenMedia> open_media{nullptr};

inline std::uint64_t big_endian_number(std::string_view bytes) {
  std::uint64_t number = 0;
  for (const char byte : bytes) {
    number = (number << 8U) | static_cast<unsigned char>(byte);
  }
  return number;
}

/// FFmpeg would read the start of an MP4 file that is cut short, and the first of several that were joined.
inline void require_whole_mp4(const InputFile& file) {
  constexpr std::uint64_t header = 8;
  for (std::uint64_t place = 0; place + header <= file.size();) {
    const std::string box = file.read_up_to(place, 2 * header);
    const std::string type = box.substr(4, 4);
    std::uint64_t size = big_endian_number(box.substr(0, 4));
    size = size == 1 ? big_endian_number(box.substr(header)) : size;
    if (type == "ftyp" && place > 0) {
      file.fail("it is several MP4 files in a row, and only the first can be read: list the files one by one");
    }
    if (size < header || size > file.size() - place) {  // a size of 0 stands for the rest of the file
      file.expect(size == 0 || (type != "mdat" && type != "moov" && type != "moof"), "its sound");
      return;
    }
    place += size;
  }
}

/// A Matroska file is a header and a segment, each with its size. A live recording leaves the segment's size open.
inline void require_whole_matroska(const InputFile& file) {
  std::uint64_t place = 0;
  for (int element = 0; element < 2; ++element) {
    place += 4;  // its id
    const auto first = static_cast<unsigned char>(file.read(place, 1, "its header").front());
    const unsigned length = std::countl_zero(first) + 1;
    file.expect(length <= 8, "its header");
    const std::uint64_t open = (std::uint64_t{1} << (7 * length)) - 1;
    const std::uint64_t size = big_endian_number(file.read(place, length, "its header")) & open;
    if (size == open) {
      return;
    }
    file.expect_range(place + length, size, "its sound");
    place += length + size;
  }
}

/// Raw AAC may follow an ID3 tag.
inline std::uint64_t id3_bytes(const InputFile& file) {
  constexpr std::uint64_t header = 10;
  const std::string start = file.read_up_to(0, header);
  if (!start.starts_with("ID3")) {
    return 0;
  }
  std::uint64_t size = 0;
  for (std::size_t at = 6; at < start.size(); ++at) {
    size = (size << 7U) | (static_cast<unsigned char>(start[at]) & 0x7fU);
  }
  return header + size;
}

/// The length of the frame of raw AAC that starts at `place`, by its header; 0 if none starts there.
inline std::uint64_t adts_frame_bytes(const InputFile& file, std::uint64_t place) {
  const std::uint64_t header = big_endian_number(file.read_up_to(place, 6));
  return ((header >> 32U) & 0xfff6U) == 0xfff0U ? (header >> 5U) & 0x1fffU : 0;
}

/// Raw AAC states no length, but a cut nearly always falls inside a frame.
inline void require_whole_adts(const InputFile& file) {
  std::uint64_t place = id3_bytes(file);
  for (std::uint64_t bytes = adts_frame_bytes(file, place); bytes > 0; bytes = adts_frame_bytes(file, place)) {
    file.expect_range(place, bytes, "its sound");
    place += bytes;
  }
}

struct MediaContainer {
  /// For messages.
  const char* name;
  const char* demuxer;
  /// Throws Damaged for a file that is cut short.
  void (*require_whole)(const InputFile&);
};

/// FFmpeg is never left to guess a container, since some containers are lists of other files and URLs.
inline std::optional<MediaContainer> media_container(const InputFile& file) {
  const std::string start = file.read_up_to(0, 8);
  if (start.starts_with("\x1a\x45\xdf\xa3")) {
    return MediaContainer{"WebM or Matroska", "matroska", require_whole_matroska};
  }
  if (start.find("ftyp", 4) == 4) {
    return MediaContainer{"MP4 or M4A", "mov", require_whole_mp4};
  }
  if (adts_frame_bytes(file, id3_bytes(file)) > 0) {
    return MediaContainer{"AAC", "aac", require_whole_adts};
  }
  return std::nullopt;
}

}  // namespace etude::detail
