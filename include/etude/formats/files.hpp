// Writes files so that a reader sees the old one or the new one, never a part.
#pragma once

#include <fcntl.h>
#include <ftw.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "etude/core/error.hpp"

namespace etude {
namespace detail {

[[noreturn]] inline void fail_to(const std::string& action, const std::filesystem::path& path, int code = errno) {
  throw Error(concat("cannot ", action, " ", path.string(), ": ", std::generic_category().message(code),
                     "; check the folder's permissions and free space"));
}

inline void make_folder(const std::filesystem::path& path) {
  std::error_code code;
  if (!path.empty() && !std::filesystem::create_directories(path, code) && code) {
    fail_to("create", path, code.value());
  }
}

inline void rename_path(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::error_code code;
  std::filesystem::rename(from, to, code);
  if (code) {
    fail_to("rename " + from.string() + " to", to, code.value());
  }
}

/// Removes a file, a link or a folder with all that is in it, and gives 0 or an errno. PyPI's libtorch.so exports a
/// `std::filesystem::remove_all` that takes the place of the standard library's and crashes.
inline int remove_tree(const std::filesystem::path& path) {
  const auto remove_one = [](const char* name, const struct stat* /*status*/, int /*kind*/, FTW* /*place*/) {
    return std::remove(name) == 0 || errno == ENOENT ? 0 : errno;
  };
  const int result = ::nftw(path.c_str(), remove_one, /*descriptors=*/16, FTW_DEPTH | FTW_PHYS);
  if (result >= 0) {
    return result;
  }
  return errno == ENOENT ? 0 : errno;
}

inline void remove_path(const std::filesystem::path& path) {
  if (const int code = remove_tree(path); code != 0) {
    fail_to("remove", path, code);
  }
}

/// Renames a file, if it is there, to the first of `<path>.1`, `<path>.2`, ... that is free, and gives that.
inline std::filesystem::path set_aside(const std::filesystem::path& path) {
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

/// An open file whose every failure is an Error that names it.
class File {
 public:
  File(std::filesystem::path path, int flags)
      : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) {
      fail_to("open", path_);
    }
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { ::close(descriptor_); }

  int descriptor() const { return descriptor_; }

  void write(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) {
        fail_to("write", path_);
      }
      bytes.remove_prefix(written < 0 ? 0 : static_cast<std::size_t>(written));
    }
  }

  /// Waits until the content is on the disk. Some file systems cannot do that for a folder.
  void sync() const {
    if (::fsync(descriptor_) != 0 && errno != EINVAL) {
      fail_to("write", path_);
    }
  }

 private:
  std::filesystem::path path_;
  int descriptor_;
};

/// Waits until the names in a folder are on the disk.
inline void sync_folder(const std::filesystem::path& path) { File(path, O_RDONLY | O_DIRECTORY).sync(); }

/// Calls `fill(file)` on a file beside `path`, then puts that in its place.
template <class Fill>
void replace_file(const std::filesystem::path& path, const Fill& fill) {
  const std::filesystem::path aside = path.string() + ".tmp";
  std::error_code code;
  try {
    const File file(aside, O_WRONLY | O_CREAT | O_TRUNC);
    fill(file);
    file.sync();
  } catch (...) {
    std::filesystem::remove(aside, code);
    throw;
  }
  rename_path(aside, path);
}

}  // namespace detail

/// Writes a file, in a folder that is made if need be. It is whole or absent.
inline void save_text(const std::filesystem::path& path, std::string_view text) {
  detail::make_folder(path.parent_path());
  detail::replace_file(path, [&](const detail::File& file) { file.write(text); });
}

}  // namespace etude
