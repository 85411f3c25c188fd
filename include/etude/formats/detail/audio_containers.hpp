// What the containers of recordings say about where their sound ends.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "etude/core/detail/bytes.hpp"
#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

/// A program that writes to a pipe cannot know a size, and leaves one near the largest, or 0.
inline bool is_unknown_size(std::uint64_t size) { return size == 0 || size >= 0x7f000000; }

/// The samples of a WAV or RF64 file.
struct WavData {
  std::uint64_t offset = 0;
  /// As the header has it; to the file's end if the header does not say.
  std::uint64_t bytes = 0;
  double bytes_per_second = 0;
  bool size_is_zero = false;
};

inline bool is_wav(std::string_view start) {
  return (start.starts_with("RIFF") || start.starts_with("RF64")) && start.size() >= 12 && start.substr(8, 4) == "WAVE";
}

inline WavData wav_data(const InputFile& file) {
  constexpr int most_chunks = 256;
  double bytes_per_second = 0;
  std::uint64_t long_size = 0;
  std::uint64_t place = 12;
  for (int chunk = 0; chunk < most_chunks; ++chunk) {
    const std::string head = file.read(place, 8, "its header");
    const std::uint64_t size = number_at<std::uint32_t>(head, 4);
    place += head.size();
    if (head.starts_with("fmt ")) {
      bytes_per_second = number_at<std::uint32_t>(file.read(place, 12, "its header"), 8);
    } else if (head.starts_with("ds64")) {
      long_size = number_at<std::uint64_t>(file.read(place, 16, "its header"), 8);
    } else if (head.starts_with("data") && bytes_per_second > 0) {
      const std::uint64_t rest = file.size() - place;
      if (long_size > 0 && long_size < std::uint64_t{1} << 62U) {
        return {place, long_size, bytes_per_second};
      }
      const bool only_tags = size == 0 && rest >= 4 && file.read(place, 4, "its header") == "LIST";
      const bool known = only_tags || !is_unknown_size(size);
      return {place, known ? size : rest, bytes_per_second, size == 0 && !known};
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

/// Whether an MP3 file's first frame, which follows any ID3 tag, gives the number of frames.
inline bool has_xing_frame(const InputFile& file) {
  const std::string tag = file.read_up_to(0, 10);
  std::uint64_t size = 0;
  for (std::size_t i = 6; tag.starts_with("ID3") && i < tag.size(); ++i) {
    size = (size << 7U) | (static_cast<unsigned char>(tag[i]) & 0x7fU);
  }
  const std::string frame = file.read_up_to(size, 96);
  return frame.find("Xing") != std::string::npos || frame.find("Info") != std::string::npos;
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
    return static_cast<double>(data.bytes) / data.bytes_per_second;
  }
  if (!magic.starts_with("fLaC")) {
    file.fail("it is neither WAV nor FLAC, so its length is not known: put that in the manifest, or convert it");
  }
  return flac_seconds(file);
}

}  // namespace etude::detail
