// What the containers of recordings say about where their sound ends.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "etude/core/detail/bytes.hpp"
#include "etude/formats/detail/binary_formats.hpp"
#include "etude/formats/detail/input_file.hpp"
#include "etude/formats/detail/mp3_frames.hpp"

namespace etude::detail {

/// A program that writes to a pipe cannot know a size, and leaves one near the largest, or 0.
inline bool is_unknown_size(std::uint64_t size) { return size == 0 || size >= 0x7f000000; }

/// How a WAV file's samples are coded.
struct WavCoding {
  static constexpr std::uint16_t kMp3 = 0x55;

  std::uint16_t tag = 0;
  double rate = 0;
  /// Encoders of compressed sound write anything here.
  double bytes_per_second = 0;
  std::uint64_t block_bytes = 0;
  /// 0 if that is not known.
  std::uint64_t frames_per_block = 0;

  explicit WavCoding(std::string chunk = "") {
    chunk.resize(20);
    tag = number_at<std::uint16_t>(chunk, 0);
    rate = number_at<std::uint32_t>(chunk, 4);
    bytes_per_second = number_at<std::uint32_t>(chunk, 8);
    block_bytes = number_at<std::uint16_t>(chunk, 12);
    if (tag == 1 || tag == 3 || tag == 6 || tag == 7 || tag == 0xfffe) {  // PCM, floats, A-law, mu-law, "extensible"
      frames_per_block = 1;
    } else if (tag == 2 || tag == 0x11 || tag == 0x31) {  // Microsoft's ADPCM, IMA's, and GSM
      frames_per_block = number_at<std::uint16_t>(chunk, 18);
    }
  }
};

/// The samples of a WAV or RF64 file.
struct WavData {
  std::uint64_t offset = 0;
  /// As the header has it; to the file's end if the header does not say.
  std::uint64_t bytes = 0;
  WavCoding coding;
  bool size_is_zero = false;

  /// The length by the rules of version 1.
  std::optional<double> seconds_by_byte_rate() const {
    return coding.bytes_per_second > 0 ? static_cast<double>(bytes) / coding.bytes_per_second : seconds();
  }

  /// Nothing if only a decoder can tell.
  std::optional<double> seconds() const {
    if (coding.frames_per_block == 0 || coding.block_bytes == 0 || coding.rate == 0) {
      return std::nullopt;
    }
    const std::uint64_t blocks = bytes / coding.block_bytes;
    return static_cast<double>(blocks) * static_cast<double>(coding.frames_per_block) / coding.rate;
  }
};

inline bool is_wav(std::string_view start) {
  return (start.starts_with("RIFF") || start.starts_with("RF64")) && start.size() >= 12 && start.substr(8, 4) == "WAVE";
}

inline WavData wav_data(const InputFile& file) {
  constexpr int most_chunks = 256;
  WavCoding coding;
  std::uint64_t long_size = 0;
  std::uint64_t place = 12;
  for (int chunk = 0; chunk < most_chunks; ++chunk) {
    const std::string head = file.read(place, 8, "its header");
    const std::uint64_t size = number_at<std::uint32_t>(head, 4);
    place += head.size();
    if (head.starts_with("fmt ")) {
      coding = WavCoding(file.read_up_to(place, std::min<std::uint64_t>(size, 20)));
    } else if (head.starts_with("ds64")) {
      long_size = number_at<std::uint64_t>(file.read(place, 16, "its header"), 8);
    } else if (head.starts_with("data") && coding.tag != 0) {
      const std::uint64_t rest = file.size() - place;
      if (long_size > 0 && long_size < std::uint64_t{1} << 62U) {
        return {place, long_size, coding};
      }
      const bool only_tags = size == 0 && rest >= 4 && file.read(place, 4, "its header") == "LIST";
      const bool known = only_tags || !is_unknown_size(size);
      return {place, known ? size : rest, coding, size == 0 && !known};
    }
    place += size + (size % 2);
  }
  file.fail("its header has no sound in it: convert it again");
}

/// Nothing for another format, or for a header that this cannot follow and libsndfile may.
inline std::optional<WavData> try_wav_data(const InputFile& file) {
  try {
    return is_wav(file.read_up_to(0, 12)) ? std::optional(wav_data(file)) : std::nullopt;
  } catch (const Damaged&) {
    return std::nullopt;
  }
}

/// Whether sound follows the samples that the header counts, as when files were joined with `cat`, or a recorder
/// stopped before it had corrected the header. Chunks, tags and padding may follow.
inline bool has_sound_after(const InputFile& file, const WavData& data) {
  constexpr std::uint64_t most_junk = 1024;
  std::uint64_t place = data.offset + data.bytes;
  for (int chunk = 0; chunk < 256 && place + most_junk < file.size(); ++chunk) {
    std::string head = file.read(place, most_junk, "its end");
    const std::size_t padding = head.find_first_not_of('\0');
    if (padding == std::string::npos) {
      return false;
    }
    place += padding == 1 ? 1 : 0;  // writers differ on whether a chunk of odd size is padded
    head.erase(0, padding == 1 ? 1 : 0);
    if (head.starts_with("ID3") || head.starts_with("TAG") || head.starts_with("APETAGEX")) {
      return false;
    }
    const bool has_name = std::all_of(head.begin(), head.begin() + 4, [](char c) { return c >= ' ' && c <= '~'; });
    place += std::uint64_t{8} + number_at<std::uint32_t>(head, 4);
    if (!has_name || is_wav(head) || place > file.size() + 8) {
      return true;
    }
  }
  return false;
}

/// Whether a second FLAC stream begins near `place`, where the decoder has stopped reading.
inline bool has_second_flac_stream(const InputFile& file, std::uint64_t place) {
  using namespace std::string_view_literals;
  constexpr std::uint64_t reach = 1U << 17U;
  const std::uint64_t first = std::max(id3_size(file.read_up_to(0, 10)) + 4, place - std::min(place, reach));
  const std::string near = file.read_up_to(first, 2 * reach);
  return near.find("fLaC\0\0\0\x22"sv) != std::string::npos || near.find("fLaC\x80\0\0\x22"sv) != std::string::npos;
}

/// The header's length, and that of the samples.
inline double sphere_end(const InputFile& file) {
  const std::string header = file.read_up_to(0, 1024);
  const auto number_after = [&](std::string_view label, double otherwise) {
    const std::size_t at = header.find(label);
    return at == std::string::npos ? otherwise
                                   : static_cast<double>(std::strtoll(&header[at + label.size()], nullptr, 10));
  };
  return number_after("NIST_1A\n", 0) +
         (number_after("\nsample_count -i ", 0) * number_after("\nchannel_count -i ", 1) *
          number_after("\nsample_n_bytes -i ", 1));
}

/// `page` has at least the 27 bytes of a page's header.
inline std::size_t ogg_page_length(std::string_view page) {
  const std::size_t segments = static_cast<unsigned char>(page[26]);
  std::size_t length = 27 + segments;
  for (const char segment : page.substr(27, segments)) {
    length += static_cast<unsigned char>(segment);
  }
  return length;
}

/// Whether the file ends inside a page. Live recordings often lack the flag for a stream's end, so that shows nothing.
inline bool ends_inside_ogg_page(const InputFile& file) {
  constexpr std::uint64_t longest_page = 65307;
  constexpr std::size_t header = 27;
  const std::uint64_t count = std::min(file.size(), longest_page);
  const std::string tail = file.read(file.size() - count, count, "its end");
  const std::string_view page = std::string_view(tail).substr(std::min<std::size_t>(count, tail.rfind("OggS")));
  return page.size() < header ? !page.empty() : ogg_page_length(page) > page.size();
}

/// Whether a stream begins after sound has, as in files that were joined with `cat`.
inline bool has_second_ogg_stream(const InputFile& file) {
  constexpr std::uint64_t header = 27;
  bool begun = false;
  for (std::uint64_t place = 0; place + header <= file.size();) {
    const std::string page = file.read_up_to(place, header + 255);
    if (!page.starts_with("OggS")) {
      break;
    }
    const bool first_of_stream = (static_cast<unsigned char>(page[5]) & 2U) != 0;
    if (first_of_stream && begun) {
      return true;
    }
    begun = !first_of_stream;
    place += ogg_page_length(page);
  }
  return false;
}

/// Whether the file is shorter than its container says. libsndfile reads these formats as if they were whole.
inline bool is_cut_short(const InputFile& file) {
  std::string start = file.read_up_to(0, 24);
  start.resize(24);
  const auto big_endian = [&](std::size_t at) -> std::uint64_t {
    return __builtin_bswap32(number_at<std::uint32_t>(start, at));
  };
  if (const std::optional<WavData> data = try_wav_data(file)) {
    return data->offset + data->bytes > file.size();
  }
  if (start.starts_with("riff")) {  // Wave64
    const auto size = number_at<std::uint64_t>(start, 16);
    return size > file.size() && size < std::uint64_t{1} << 62U;
  }
  if (start.starts_with("FORM")) {  // AIFF, whose last byte of padding is often left out
    return !is_unknown_size(big_endian(4)) && big_endian(4) + 7 > file.size();
  }
  if (start.starts_with(".snd")) {
    return !is_unknown_size(big_endian(8)) && big_endian(4) + big_endian(8) > file.size();
  }
  if (start.starts_with("NIST_1A")) {
    return sphere_end(file) > static_cast<double>(file.size());
  }
  return start.starts_with("OggS") && ends_inside_ogg_page(file);
}

inline double flac_seconds(const InputFile& file) {
  std::uint64_t bits = 0;  // 20 for the rate, 8 for the channels and the depth, and 36 for the number of samples
  for (const char byte : file.read(18, 8, "its header")) {
    bits = (bits << 8U) | static_cast<unsigned char>(byte);
  }
  const std::uint64_t rate = bits >> 44U;
  const std::uint64_t samples = bits & ((std::uint64_t{1} << 36U) - 1);
  if (rate == 0 || samples == 0) {
    file.fail("its header does not give its length: encode it again, into a file instead of a pipe");
  }
  return static_cast<double>(samples) / static_cast<double>(rate);
}

inline double audio_seconds(const InputFile& file) {
  const std::string magic = file.read(0, 12, "its header");
  if (is_wav(magic)) {
    const WavData data = wav_data(file);
    if (!data.seconds()) {
      file.fail(concat(data.coding.tag == WavCoding::kMp3 ? "it is MP3 inside a WAV file" : "its sound is compressed",
                       ", so its header does not give its length: ", kConvertToFlac));
    }
    return *data.seconds();
  }
  if (!magic.starts_with("fLaC")) {
    file.fail("it is neither WAV nor FLAC, so its length is not known: put that in the manifest, or convert it");
  }
  return flac_seconds(file);
}

}  // namespace etude::detail
