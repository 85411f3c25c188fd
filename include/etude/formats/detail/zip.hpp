// Finds the members of a zip archive.
//
// LibTorch's PyTorchStreamReader cannot take its place. Its constructor inflates the records `version` and
// `.data/serialization_id` at whatever size the archive claims, before a caller can check a size: opening a file of
// 260 KB took 768 MiB. Nor does it tell whether a record is compressed, which reading tensors in place depends on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "etude/core/detail/bytes.hpp"
#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

/// A stretch of a file, known to lie within it.
struct Region {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// Members are named without the top folder, in which `torch.save` puts them all.
class ZipDirectory {
 public:
  struct Member {
    /// Where the member's own header is, and its entry in the directory.
    std::uint64_t header = 0;
    std::uint64_t entry = 0;
    std::uint64_t bytes = 0;
    std::uint64_t packed_bytes = 0;
    std::uint32_t crc = 0;
    bool compressed = false;
  };

  explicit ZipDirectory(const InputFile& file) : file_(file) {
    const Region region = find_directory();
    file.expect(region.bytes <= kMaxBytes, kWhat);
    const std::string directory = file.read(region.offset, region.bytes, kWhat);
    for (std::string_view rest = directory; !rest.empty();) {
      rest.remove_prefix(read_member(rest, region.offset + region.bytes - rest.size()));
    }
  }

  std::optional<Region> find(const std::string& name) const {
    const auto found = members_.find(name);
    if (found == members_.end()) {
      return std::nullopt;
    }
    const Member& member = found->second;
    if (member.compressed) {
      file_.fail("'" + name + "' in it is compressed, which torch.save never does: load and save it again in Python");
    }
    return data_of(name);
  }

  const std::map<std::string, Member>& members() const { return members_; }

  /// A member's bytes as they are stored, compressed or not.
  Region data_of(const std::string& name) const {
    const Member& member = members_.at(name);
    const std::string what = "the record '" + name + "'";
    const std::string header = file_.read(member.header, 30, what);
    file_.expect(header.starts_with("PK\3\4"), what);
    const Region data{member.header + 30 + number_at<std::uint16_t>(header, 26) + number_at<std::uint16_t>(header, 28),
                      member.packed_bytes};
    file_.expect_range(data.offset, data.bytes, what);
    return data;
  }

  /// The rest of the name of each file that starts with `folder`.
  std::vector<std::string> names_in(const std::string& folder) const {
    std::vector<std::string> names;
    for (auto next = members_.lower_bound(folder); next != members_.end() && next->first.starts_with(folder); ++next) {
      if (!next->first.ends_with('/')) {
        names.push_back(next->first.substr(folder.size()));
      }
    }
    return names;
  }

 private:
  static constexpr std::string_view kWhat = "the zip directory";
  static constexpr std::uint64_t kMaxBytes = std::uint64_t{128} << 20U;

  Region find_directory() const {
    constexpr std::uint64_t end_size = 22;
    constexpr std::uint64_t locator_size = 20;
    const std::uint64_t span = std::min(file_.size(), locator_size + end_size + 0xffff);  // a comment may follow
    file_.expect(span >= end_size, kWhat);
    const std::string tail = file_.read(file_.size() - span, span, kWhat);
    const std::size_t end = tail.rfind("PK\5\6", span - end_size);
    file_.expect(end != std::string::npos, kWhat);
    if (end < locator_size || tail.compare(end - locator_size, 4, "PK\6\7") != 0) {
      return {number_at<std::uint32_t>(tail, end + 16), number_at<std::uint32_t>(tail, end + 12)};
    }
    const std::string wide = file_.read(number_at<std::uint64_t>(tail, end - locator_size + 8), 56, kWhat);
    file_.expect(wide.starts_with("PK\6\6"), kWhat);
    return {number_at<std::uint64_t>(wide, 48), number_at<std::uint64_t>(wide, 40)};
  }

  /// Gives the length of the entry that `rest` starts with.
  std::size_t read_member(std::string_view rest, std::uint64_t entry) {
    constexpr std::size_t fixed = 46;
    file_.expect(rest.size() >= fixed && rest.starts_with("PK\1\2"), kWhat);
    const std::size_t name_size = number_at<std::uint16_t>(rest, 28);
    const std::size_t extra_size = number_at<std::uint16_t>(rest, 30);
    const std::size_t length = fixed + name_size + extra_size + number_at<std::uint16_t>(rest, 32);
    file_.expect(length <= rest.size(), kWhat);

    // Numbers too large for their 32 bits follow in the zip64 field, in this order.
    std::string_view wide = zip64_field(rest.substr(fixed + name_size, extra_size));
    const auto widened = [&](std::size_t offset) -> std::uint64_t {
      if (const auto narrow = number_at<std::uint32_t>(rest, offset); narrow != 0xffffffff) {
        return narrow;
      }
      file_.expect(wide.size() >= 8, kWhat);
      return number_at<std::uint64_t>(std::exchange(wide, wide.substr(8)));
    };
    const std::uint64_t bytes = widened(24);
    const std::uint64_t packed = widened(20);
    const std::string_view name = rest.substr(fixed, name_size);
    members_[std::string(name.substr(name.find('/') + 1))] = {
        .header = widened(42),
        .entry = entry,
        .bytes = bytes,
        .packed_bytes = packed,
        .crc = number_at<std::uint32_t>(rest, 16),
        .compressed = packed != bytes || number_at<std::uint16_t>(rest, 10) != 0};
    return length;
  }

  static std::string_view zip64_field(std::string_view extra) {
    while (extra.size() >= 4) {
      const std::string_view field = extra.substr(4, number_at<std::uint16_t>(extra, 2));
      if (number_at<std::uint16_t>(extra) == 1) {
        return field;
      }
      extra.remove_prefix(4 + field.size());
    }
    return {};
  }

  const InputFile& file_;
  std::map<std::string, Member> members_;
};

}  // namespace etude::detail
