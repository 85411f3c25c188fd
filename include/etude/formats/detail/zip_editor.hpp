// Copies a zip archive with other bytes in some of its uncompressed members. All else keeps its bytes and its place.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "etude/formats/detail/zip.hpp"
#include "etude/formats/detail/zlib.hpp"
#include "etude/formats/files.hpp"

namespace etude::detail {

class ZipEditor {
 public:
  /// Checks each member against its CRC, a block at a time, since a copy with new CRCs would hide the damage.
  explicit ZipEditor(const InputFile& file) : file_(file), zip_(file) {
    for (const auto& entry : zip_.members()) {
      const Region data = zip_.data_of(entry.first);
      file_.expect(by_offset_.emplace(data.offset, entry.first).second, "the zip directory");
    }
    std::uint64_t end = 0;
    std::uint64_t inflated = 0;
    for (const auto& [offset, name] : by_offset_) {
      const ZipDirectory::Member& member = zip_.members().at(name);
      file_.expect(member.header >= end && member.entry >= offset + member.packed_bytes, "the zip directory");
      end = offset + member.packed_bytes;
      const std::string what = "the record '" + name + "'";
      if (member.compressed) {
        file_.expect(member.bytes <= kMaxInflatedBytes - inflated, what);
        inflated += member.bytes;
      }
      std::uint32_t crc = 0;
      read(name, [&](std::string_view block) { crc = extended_crc(crc, block); });
      // PyTorch can be told to write no CRCs.
      file_.expect(crc == member.crc || member.crc == 0, what);
    }
  }

  /// The name of the member that has this byte of the file.
  const std::string& member_at(std::uint64_t offset) const { return std::prev(by_offset_.upper_bound(offset))->second; }

  Region data_of(const std::string& name) const { return zip_.data_of(name); }

  /// Whether a member whose name ends in `suffix` has this text.
  bool has_text(std::string_view suffix, std::string_view text) const {
    bool found = false;
    for (const auto& member : zip_.members()) {
      if (member.first.ends_with(suffix)) {
        std::string recent;
        read(member.first, [&](std::string_view block) {
          recent.erase(0, recent.size() - std::min(recent.size(), text.size())).append(block);
          found = found || recent.find(text) != std::string::npos;
        });
      }
    }
    return found;
  }

  void copy_to(const File& output) const {
    for_each_block({0, file_.size()}, [&](std::string_view block) { output.write(block); });
  }

  /// Changes a member of the copy. `bytes` has that member's size.
  void replace(const std::string& name, std::string_view bytes, const File& output) const {
    const ZipDirectory::Member& member = zip_.members().at(name);
    const Region data = zip_.data_of(name);
    const std::string crc = little_endian(extended_crc(0, bytes));
    output.write_at(data.offset, bytes);
    output.write_at(member.entry + 16, crc);
    // With bit 3 of the flags, the member's own copy of the CRC follows its data, perhaps after a signature.
    if ((number_at<std::uint16_t>(file_.read(member.header + 6, 2, name)) & 8U) == 0) {
      output.write_at(member.header + 14, crc);
    } else {
      const std::uint64_t end = data.offset + data.bytes;
      output.write_at(file_.read(end, 8, "the record '" + name + "'").starts_with("PK\7\10") ? end + 4 : end, crc);
    }
  }

 private:
  static constexpr std::uint64_t kBlock = 1U << 18U;
  /// Only code and extra files are compressed, so this bounds the time that a file built to inflate can take.
  static constexpr std::uint64_t kMaxInflatedBytes = std::uint64_t{1} << 30U;

  /// zlib's z_stream, whose layout has been the same since version 1.0.
  struct Stream {
    const char* next_in = nullptr;
    unsigned avail_in = 0;
    unsigned long total_in = 0;
    char* next_out = nullptr;
    unsigned avail_out = 0;
    unsigned long total_out = 0;
    std::array<void*, 5> message_state_and_allocator{};
    int data_type = 0;
    std::array<unsigned long, 2> checksum_and_reserved{};
  };

  template <class Function>
  Function* zlib(const char* name) const {
    auto* function = zlib_function<Function>(name);
    if (function == nullptr) {
      throw InputError(file_.name() + " is a zip archive, and libz.so.1 is not installed: install zlib");
    }
    return function;
  }

  template <class Take>
  void for_each_block(Region region, const Take& take) const {
    for (std::uint64_t done = 0; done < region.bytes; done += kBlock) {
      take(file_.read(region.offset + done, std::min(kBlock, region.bytes - done), "its end"));
    }
  }

  std::uint32_t extended_crc(std::uint32_t crc, std::string_view bytes) const {
    auto* extend = zlib<unsigned long(unsigned long, const char*, std::size_t)>("crc32_z");
    return bytes.empty() ? crc : extend(crc, bytes.data(), bytes.size());
  }

  /// Gives a member's content to `take`, a block at a time.
  void read(const std::string& name, const std::function<void(std::string_view)>& take) const {
    if (!zip_.members().at(name).compressed) {
      for_each_block(zip_.data_of(name), take);
      return;
    }
    constexpr int raw_deflate = -15;
    constexpr int ended = 1;
    constexpr int needs_input = -5;
    const std::string what = "the record '" + name + "'";
    const std::uint64_t size = zip_.members().at(name).bytes;
    Stream stream;
    if (zlib<int(Stream*, int, const char*, int)>("inflateInit2_")(&stream, raw_deflate, "1", sizeof stream) != 0) {
      throw Error("zlib cannot start to read " + file_.name() + ": check the free memory");
    }
    const std::unique_ptr<Stream, int (*)(Stream*)> closer(&stream, zlib<int(Stream*)>("inflateEnd"));
    std::string inflated(std::min(kBlock, size + 1), '\0');
    int status = 0;
    for_each_block(zip_.data_of(name), [&](std::string_view block) {
      stream.next_in = block.data();
      stream.avail_in = block.size();
      for (stream.avail_out = 0; status != ended && stream.avail_out == 0;) {
        stream.next_out = inflated.data();
        stream.avail_out = inflated.size();
        status = zlib<int(Stream*, int)>("inflate")(&stream, 0);
        file_.expect((status == 0 || status == ended || status == needs_input) && stream.total_out <= size, what);
        take({inflated.data(), inflated.size() - stream.avail_out});
      }
    });
    file_.expect(status == ended && stream.total_out == size, what);
  }

  const InputFile& file_;
  ZipDirectory zip_;
  std::map<std::uint64_t, std::string> by_offset_;
};

}  // namespace etude::detail
