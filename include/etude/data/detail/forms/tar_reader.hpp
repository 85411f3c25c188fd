// The definition for etude/data/shards.hpp.
#pragma once

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>

#include "etude/data/shards.hpp"
#include "etude/formats/detail/input_file.hpp"

namespace etude {

namespace detail {

/// libarchive reads through this class, so that it skips what lies between the headers, and so that a failure of the
/// storage is not taken for damage to the file.
class TarReader {
 public:
  explicit TarReader(const std::filesystem::path& path) : file_(path) {
    archive_read_support_format_tar(archive_.get());
    archive_read_set_format_option(archive_.get(), "tar", "read_concatenated_archives", "1");
    archive_read_set_format_option(archive_.get(), "tar", "mac-ext", nullptr);
  }

  TarListing list() {
    TarListing listing;
    std::uint64_t end = 0;  // of the last member
    archive_entry* entry = nullptr;
    int status = archive_read_open2(archive_.get(), this, nullptr, read, skip, nullptr);
    while (is_good(status) && is_good(status = archive_read_next_header(archive_.get(), &entry))) {
      const auto offset = static_cast<std::uint64_t>(archive_filter_bytes(archive_.get(), 0));
      const auto bytes = static_cast<std::uint64_t>(archive_entry_size(entry));
      const bool sparse = archive_entry_sparse_count(entry) > 0;
      if (!sparse && (offset > file_.size() || bytes > file_.size() - offset)) {
        break;
      }
      if (is_hole(end, offset)) {
        break;
      }
      end = offset + (sparse ? 0 : (bytes + kBlock - 1) / kBlock * kBlock);
      if (archive_entry_filetype(entry) == AE_IFREG && archive_entry_hardlink(entry) == nullptr && !sparse) {
        listing.members.push_back({name_of(entry), offset, bytes});
      } else if (sparse || archive_entry_filetype(entry) == AE_IFLNK || archive_entry_hardlink(entry) != nullptr) {
        listing.links.push_back({.name = name_of(entry), .offset = offset, .is_link = true});
      }
    }
    if (failure_) {
      std::rethrow_exception(failure_);
    }
    const bool hole = is_hole(end, file_.size());
    if (hole && !listing.members.empty()) {
      listing.members.pop_back();  // the zeros are likely to start inside it
    }
    // A whole tar file ends in blocks of zeros, which libarchive does not insist on.
    if (status != ARCHIVE_EOF || hole || end + kBlock > file_.size()) {
      listing.fault = concat("it is damaged or cut short after ", listing.members.size(), " members and ", end,
                             " of its ", file_.size(), " bytes");
    }
    return listing;
  }

 private:
  static constexpr std::uint64_t kBlock = 512;

  /// Whether zeros follow a member, for longer than tar pads a file. A download that has broken off leaves those.
  bool is_hole(std::uint64_t from, std::uint64_t to) const {
    constexpr std::uint64_t most_padding = 48 * kBlock;
    return to > from + most_padding && file_.read(from, kBlock, "a header") == std::string(kBlock, '\0');
  }

  /// A warning is about a name that the locale cannot show, whose bytes are then kept.
  static bool is_good(int status) { return status == ARCHIVE_OK || status == ARCHIVE_WARN; }

  static std::string name_of(archive_entry* entry) {
    const char* name = archive_entry_pathname(entry);
    return name != nullptr ? name : "";
  }

  static la_ssize_t read(archive* /*archive*/, void* self, const void** bytes) {
    TarReader& reader = *static_cast<TarReader*>(self);
    const std::uint64_t count = std::min<std::uint64_t>(reader.buffer_.size(), reader.file_.size() - reader.place_);
    try {
      reader.file_.read_into(reader.buffer_.data(), reader.place_, count);
    } catch (const Error&) {
      reader.failure_ = std::current_exception();  // nothing may be thrown through C
      return ARCHIVE_FATAL;
    }
    reader.place_ += count;
    *bytes = reader.buffer_.data();
    return static_cast<la_ssize_t>(count);
  }

  static la_int64_t skip(archive* /*archive*/, void* self, la_int64_t wanted) {
    TarReader& reader = *static_cast<TarReader*>(self);
    const std::uint64_t count = std::min<std::uint64_t>(wanted, reader.file_.size() - reader.place_);
    reader.place_ += count;
    return static_cast<la_int64_t>(count);
  }

  InputFile file_;
  std::uint64_t place_ = 0;
  std::array<char, 4 * kBlock> buffer_{};
  std::exception_ptr failure_;
  std::unique_ptr<archive, int (*)(archive*)> archive_{archive_read_new(), archive_read_free};
};

}  // namespace detail

inline TarListing list_tar(const std::filesystem::path& path) { return detail::TarReader(path).list(); }

}  // namespace etude
