// Reads parts of a binary file whose content cannot be trusted.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "etude/core/detail/checksum.hpp"
#include "etude/core/error.hpp"

namespace etude::detail {

/// A file's content is wrong, as opposed to out of reach.
class Damaged : public InputError {
 public:
  using InputError::InputError;
};

class InputFile {
 public:
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  explicit InputFile(std::filesystem::path path)
      : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) {
      fail_to_open(errno);
    }
    struct stat facts{};
    if (::fstat(descriptor_, &facts) != 0 || !S_ISREG(facts.st_mode)) {
      ::close(descriptor_);
      throw InputError(path_.string() + " is not a plain file: check the path");
    }
    size_ = facts.st_size;
  }

  /// A member of an archive, as if it were a file; with no `bytes`, the whole file.
  InputFile(std::filesystem::path path, std::uint64_t offset, std::uint64_t bytes) : InputFile(std::move(path)) {
    if (bytes > 0) {
      start_ = offset;
      is_member_ = true;
      expect_range(offset, bytes, "it");
      size_ = bytes;
    }
  }

  /// Bytes in memory, as if they were a file called `name`. They must outlive the object, which has no descriptor.
  InputFile(std::filesystem::path name, std::string_view bytes)
      : path_(std::move(name)), descriptor_(-1), size_(bytes.size()), memory_(bytes) {}

  /// The same for bytes that the object keeps alive.
  InputFile(std::filesystem::path name, std::shared_ptr<const std::string> bytes)
      : InputFile(std::move(name), std::string_view(*bytes)) {
    owner_ = std::move(bytes);
  }

  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile() {
    if (descriptor_ >= 0) {
      ::close(descriptor_);
    }
  }

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  std::uint64_t size() const { return size_; }
  bool is_member() const { return is_member_; }

  /// The path, and for a member its place.
  std::string name() const { return is_member_ ? concat(path_.string(), " at byte ", start_) : path_.string(); }

  /// Reads the whole file or member in one call, and no byte beyond. Later reads come from memory.
  void load() {
    if (!memory_) {
      ::posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
      loaded_ = read(0, size_, "it");
      memory_ = loaded_;
    }
  }

  [[noreturn]] void fail(const std::string& problem) const { throw Damaged(name() + ": " + problem); }

  /// Refuses the file unless `ok`. `what` names the part that is wrong.
  void expect(bool ok, std::string_view what) const {
    if (!ok) {
      fail(concat(what, " is damaged or cut short: copy or save the file again"));
    }
  }

  void expect_range(std::uint64_t offset, std::uint64_t count, std::string_view what) const {
    expect(offset <= size_ && count <= size_ - offset, what);
  }

  std::string read(std::uint64_t offset, std::uint64_t count, std::string_view what) const {
    expect_range(offset, count, what);
    std::string bytes(count, '\0');
    read_into(bytes.data(), offset, count);
    return bytes;
  }

  /// Gives fewer bytes, or none, where the file ends before `offset + count`.
  std::string read_up_to(std::uint64_t offset, std::uint64_t count) const {
    return offset < size_ ? read(offset, std::min(count, size_ - offset), "it") : "";
  }

  void read_into(void* target, std::uint64_t offset, std::uint64_t count) const {
    if (memory_ && count > 0) {
      expect_range(offset, count, "its end");
      memory_->copy(static_cast<char*>(target), count, offset);
      return;
    }
    for (std::uint64_t done = 0; done < count;) {
      const ssize_t got = ::pread(descriptor_, static_cast<char*>(target) + done, count - done,
                                  static_cast<off_t>(start_ + offset + done));
      if (got < 0 && errno != EINTR) {
        throw Error(concat("cannot read ", path_.string(), ": ", std::generic_category().message(errno)));
      }
      expect(got != 0, "its end");
      done += got < 0 ? 0 : got;
    }
  }

 private:
  /// Storage that fails for a while is no fault of the file's, so nothing may go on without that file.
  [[noreturn]] void fail_to_open(int code) const {
    const std::string problem = concat("cannot open ", path_.string(), ": ", std::generic_category().message(code));
    if (code == EIO || code == ESTALE || code == ETIMEDOUT || code == ENOTCONN || code == EMFILE || code == ENFILE) {
      throw Error(problem + "; check the storage and the limit on open files, and start again");
    }
    throw InputError(problem + "; check the path");
  }

  std::filesystem::path path_;
  int descriptor_;
  std::uint64_t size_ = 0;
  std::uint64_t start_ = 0;
  bool is_member_ = false;
  std::string loaded_;
  std::shared_ptr<const std::string> owner_;
  std::optional<std::string_view> memory_;
};

/// A checksum of all the bytes of a file or a member.
inline std::string content_checksum(const InputFile& file) {
  constexpr std::uint64_t block = 1U << 20U;
  Checksum checksum;
  for (std::uint64_t offset = 0; offset < file.size(); offset += block) {
    checksum.add(file.read_up_to(offset, block));
  }
  return checksum.text();
}

/// Whether two paths name one file or folder, or plain files with equal bytes.
inline bool have_same_content(const std::filesystem::path& a, const std::filesystem::path& b) {
  std::error_code code;
  if (std::filesystem::equivalent(a, b, code)) {
    return true;
  }
  return std::filesystem::is_regular_file(a, code) && std::filesystem::is_regular_file(b, code) &&
         std::filesystem::file_size(a, code) == std::filesystem::file_size(b, code) &&
         content_checksum(InputFile(a)) == content_checksum(InputFile(b));
}

}  // namespace etude::detail
