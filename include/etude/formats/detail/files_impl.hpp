// The definitions for etude/formats/files.hpp.
#pragma once

#include <fcntl.h>
#include <ftw.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <string>
#include <system_error>
#include <utility>

#include "etude/formats/files.hpp"

namespace etude {

namespace detail {

ETUDE_INLINE void fail_to(const std::string& action, const std::filesystem::path& path, int code) {
  throw Error(concat("cannot ", action, " ", path.string(), ": ", std::generic_category().message(code),
                     "; check the folder's permissions and free space"));
}

ETUDE_INLINE void make_folder(const std::filesystem::path& path) {
  std::error_code code;
  if (!path.empty() && !std::filesystem::create_directories(path, code) && code) {
    fail_to("create", path, code.value());
  }
}

ETUDE_INLINE void rename_path(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::error_code code;
  std::filesystem::rename(from, to, code);
  if (code) {
    fail_to("rename " + from.string() + " to", to, code.value());
  }
}

ETUDE_INLINE void copy_path(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (std::error_code code; !std::filesystem::copy_file(from, to, code)) {
    if (code != std::errc::file_exists) {
      std::remove(to.c_str());
    }
    fail_to("write", to, code.value());
  }
}

ETUDE_INLINE int remove_tree(const std::filesystem::path& path) {
  const auto remove_one = [](const char* name, const struct stat* /*status*/, int /*kind*/, FTW* /*place*/) {
    return std::remove(name) == 0 || errno == ENOENT ? 0 : errno;
  };
  const int result = ::nftw(path.c_str(), remove_one, /*descriptors=*/16, FTW_DEPTH | FTW_PHYS);
  if (result >= 0) {
    return result;
  }
  return errno == ENOENT ? 0 : errno;
}

ETUDE_INLINE void remove_path(const std::filesystem::path& path) {
  if (const int code = remove_tree(path); code != 0) {
    fail_to("remove", path, code);
  }
}

ETUDE_INLINE std::filesystem::path set_aside(const std::filesystem::path& path) {
  std::error_code code;
  int number = 1;
  while (std::filesystem::exists(concat(path.string(), ".", number), code)) {
    ++number;
  }
  std::filesystem::path aside = concat(path.string(), ".", number);
  if (std::filesystem::exists(path, code)) {
    rename_path(path, aside);
  }
  return aside;
}

ETUDE_INLINE File::File(std::filesystem::path path, int flags)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) {
    fail_to("open", path_);
  }
}

ETUDE_INLINE void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) {
      fail_to("write", path_);
    }
    bytes.remove_prefix(written < 0 ? 0 : static_cast<std::size_t>(written));
  }
}

ETUDE_INLINE void File::write_at(std::uint64_t offset, std::string_view bytes) const {
  if (::lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) < 0) {
    fail_to("write", path_);
  }
  write(bytes);
}

ETUDE_INLINE void File::truncate(std::uint64_t size) const {
  if (::ftruncate(descriptor_, static_cast<off_t>(size)) != 0) {
    fail_to("write", path_);
  }
}

ETUDE_INLINE void File::sync() const {
  if (::fsync(descriptor_) != 0 && errno != EINVAL) {
    fail_to("write", path_);
  }
}

ETUDE_INLINE void sync_folder(const std::filesystem::path& path) { File(path, O_RDONLY | O_DIRECTORY).sync(); }

}  // namespace detail

ETUDE_INLINE void save_text(const std::filesystem::path& path, std::string_view text) {
  detail::make_folder(path.parent_path());
  detail::replace_file(path, [&](const detail::File& file) { file.write(text); });
}

}  // namespace etude
