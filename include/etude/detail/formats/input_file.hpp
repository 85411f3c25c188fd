// Reads parts of a binary file whose content cannot be trusted.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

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
      throw InputError(
          concat("cannot open ", path_.string(), ": ", std::generic_category().message(errno), "; check the path"));
    }
    struct stat facts{};
    if (::fstat(descriptor_, &facts) != 0 || !S_ISREG(facts.st_mode)) {
      ::close(descriptor_);
      throw InputError(path_.string() + " is not a plain file: check the path");
    }
    size_ = facts.st_size;
  }
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile() { ::close(descriptor_); }

  const std::filesystem::path& path() const { return path_; }
  std::uint64_t size() const { return size_; }

  [[noreturn]] void fail(const std::string& problem) const { throw Damaged(path_.string() + ": " + problem); }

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

  void read_into(void* target, std::uint64_t offset, std::uint64_t count) const {
    for (std::uint64_t done = 0; done < count;) {
      const ssize_t got =
          ::pread(descriptor_, static_cast<char*>(target) + done, count - done, static_cast<off_t>(offset + done));
      if (got < 0 && errno != EINTR) {
        throw Error(concat("cannot read ", path_.string(), ": ", std::generic_category().message(errno)));
      }
      expect(got != 0, "its end");
      done += got < 0 ? 0 : got;
    }
  }

 private:
  std::filesystem::path path_;
  int descriptor_;
  std::uint64_t size_ = 0;
};

}  // namespace etude::detail
