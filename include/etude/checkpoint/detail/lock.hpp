// Keeps a second run out of a folder, and notices when the folder is no longer this run's.
#pragma once

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <string>

#include "etude/formats/files.hpp"

namespace etude::detail {

/// The run's folder has been removed, replaced or taken over.
class FolderLost : public Error {
 public:
  using Error::Error;
};

/// The kernel drops the lock when the process ends in any way. The file only names the lock's owner.
class FolderLock {
 public:
  FolderLock(const std::filesystem::path& folder, const std::string& writer)
      : path_(std::filesystem::absolute(folder / ".lock")), file_(path_, O_RDWR | O_CREAT) {
    held_ = ::flock(file_.descriptor(), LOCK_EX | LOCK_NB) == 0;
    if (!held_ && errno == EWOULDBLOCK) {
      std::string owner;
      std::getline(std::ifstream(path_), owner);
      throw InputError(concat("another run is using ", folder.string(), owner.empty() ? "" : " (" + owner + ")",
                              ": stop that run, or train into another folder"));
    }
    std::array<char, 256> host{};
    ::gethostname(host.data(), host.size() - 1);
    // A full disk must not keep a run from starting, so that it can prune.
    const std::string owner = concat("process ", ::getpid(), " on ", host.data(), ", id ", writer);
    if (::write(file_.descriptor(), (owner + "\n").data(), owner.size() + 1) > std::ssize(owner) && !held_) {
      signature_ = owner;
    }
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  // A child that the host has forked shares the lock, so closing the file would not be enough.
  ~FolderLock() { ::flock(file_.descriptor(), LOCK_UN); }

  /// False on a file system that has no locks.
  bool held() const { return held_; }

  /// Throws unless the folder at the path is still the one that was locked. Any thread may call it.
  void require_own_folder() const {
    struct stat own{};
    struct stat now{};
    const bool found = ::stat(path_.c_str(), &now) == 0;
    const bool gone = !found && (errno == ENOENT || errno == ENOTDIR);
    if (gone || (found && ::fstat(file_.descriptor(), &own) == 0 && own.st_ino != now.st_ino)) {
      throw FolderLost(path_.parent_path().string() + " has been removed or replaced while this run was using it, " +
                       "so the run stops and leaves it alone: start it again in a folder of its own");
    }
    if (std::string owner; !signature_.empty() && std::getline(std::ifstream(path_), owner) && owner != signature_) {
      throw FolderLost(concat("another run (", owner, ") has started in ", path_.parent_path().string(),
                              ", so this one stops and leaves it alone: give each run a folder of its own"));
    }
  }

 private:
  std::filesystem::path path_;
  File file_;
  bool held_ = false;
  std::string signature_;  // without a lock, the last run to write its name into the file has the folder
};

}  // namespace etude::detail
