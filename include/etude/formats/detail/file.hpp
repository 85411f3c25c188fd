// File operations whose every failure is an Error that names the path.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>

#include "etude/core/error.hpp"

namespace etude::detail {

[[noreturn]] void fail_to(const std::string& action, const std::filesystem::path& path, int code = errno);

void make_folder(const std::filesystem::path& path);

void rename_path(const std::filesystem::path& from, const std::filesystem::path& to);

/// Copies a file, whole or not at all.
void copy_path(const std::filesystem::path& from, const std::filesystem::path& to);

/// Removes a file, a link or a folder with all that is in it, and gives 0 or an errno. PyPI's libtorch.so exports a
/// `std::filesystem::remove_all` that takes the place of the standard library's and crashes.
int remove_tree(const std::filesystem::path& path);

void remove_path(const std::filesystem::path& path);

/// Renames a file, if it is there, to the first of `<path>.1`, `<path>.2`, ... that is free, and gives that.
std::filesystem::path set_aside(const std::filesystem::path& path);

/// An open file whose every failure is an Error that names it.
class File {
 public:
  File(std::filesystem::path path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { ::close(descriptor_); }

  int descriptor() const { return descriptor_; }

  void write(std::string_view bytes) const;
  void write_at(std::uint64_t offset, std::string_view bytes) const;
  void truncate(std::uint64_t size) const;

  /// Waits until the content is on the disk. Some file systems cannot do that for a folder.
  void sync() const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

/// Waits until the names in a folder are on the disk.
void sync_folder(const std::filesystem::path& path);

/// Calls `fill(file)` on a file beside `path`, then renames that file to `path`.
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

}  // namespace etude::detail
