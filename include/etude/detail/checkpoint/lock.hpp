// Keeps a second run out of a folder.
#pragma once

#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <string>

#include "etude/formats/files.hpp"

namespace etude::detail {

/// The kernel holds the lock, and drops it when the process ends in any way. The file only says who has it.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder) : file_(folder / ".lock", O_RDWR | O_CREAT) {
    held_ = ::flock(file_.descriptor(), LOCK_EX | LOCK_NB) == 0;
    if (!held_ && errno == EWOULDBLOCK) {
      std::string owner;
      std::getline(std::ifstream(folder / ".lock"), owner);
      throw InputError(concat("another run is using ", folder.string(), owner.empty() ? "" : " (" + owner + ")",
                              ": stop that run, or train into another folder"));
    }
    std::array<char, 256> host{};
    ::gethostname(host.data(), host.size() - 1);
    // A full disk must not keep a run from starting, so that it can prune.
    const std::string owner = concat("process ", ::getpid(), " on ", host.data(), "\n");
    [[maybe_unused]] const ssize_t written = ::write(file_.descriptor(), owner.data(), owner.size());
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  // A child that the host has forked shares the lock, so closing the file would not be enough.
  ~FolderLock() { ::flock(file_.descriptor(), LOCK_UN); }

  /// False on a file system that has no locks.
  bool held() const { return held_; }

 private:
  File file_;
  bool held_ = false;
};

}  // namespace etude::detail
