// A file that many processes may want at once, and that one of them makes.
#pragma once

#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "etude/core/detail/stopwatch.hpp"
#include "etude/core/task_progress.hpp"
#include "etude/formats/files.hpp"

namespace etude::detail {

inline std::filesystem::path writable_folder(const std::vector<std::filesystem::path>& folders) {
  std::vector<std::string> tried;
  for (const std::filesystem::path& folder : folders) {
    std::error_code code;
    std::filesystem::create_directories(folder, code);
    if (std::filesystem::is_directory(folder, code) && ::access(folder.c_str(), W_OK) == 0) {
      return folder;
    }
    tried.push_back(folder);
  }
  throw InputError("cannot write an index into " + list_of(tried) +
                   ": set index_dir to a folder that can be written to");
}

inline void wait_for_lock(const File& lock, const ProgressCallback& on_progress) {
  ProgressTask task(on_progress, "waiting for another process to index", "seconds");
  const Stopwatch watch;
  while (::flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
    task.update(static_cast<std::int64_t>(watch.seconds()));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

/// Removes the temporary files of processes that were killed while they made the file. A live process writes to its
/// file more than once an hour.
inline void remove_leftovers(const std::filesystem::path& path) {
  const auto limit = std::filesystem::file_time_type::clock::now() - std::chrono::hours(1);
  std::error_code code;
  for (const auto& item : std::filesystem::directory_iterator(path.parent_path(), code)) {
    const std::string name = item.path().filename();
    if (name.starts_with(path.filename().string() + ".") && name.ends_with(".tmp") &&
        item.last_write_time(code) < limit) {
      std::filesystem::remove(item.path(), code);
    }
  }
}

/// Looks for the file in each of the folders, and makes it in the first that can be written to. `try_open` says whether
/// the file is whole and current. Gives false if the file was out of date as soon as it had been made.
///
/// The lock only saves work. Where a file system has no locks, or only local locks, each process writes a file of its
/// own and renames it, and all those files are equal.
inline bool open_or_make(const std::vector<std::filesystem::path>& folders, const std::string& name,
                         const ProgressCallback& on_progress,
                         const std::function<bool(const std::filesystem::path&)>& try_open,
                         const std::function<void(const std::filesystem::path&)>& make) {
  for (const std::filesystem::path& folder : folders) {
    if (try_open(folder / name)) {
      return true;
    }
  }
  const std::filesystem::path path = writable_folder(folders) / name;
  const std::filesystem::path lock_path = path.string() + ".lock";
  std::error_code code;
  // Another user's lock file may only be readable.
  const File lock(lock_path, std::filesystem::exists(lock_path, code) && ::access(lock_path.c_str(), W_OK) != 0
                                 ? O_RDONLY
                                 : O_RDWR | O_CREAT);
  wait_for_lock(lock, on_progress);
  if (try_open(path)) {
    return true;
  }
  remove_leftovers(path);
  std::random_device random;
  const std::filesystem::path own = concat(path.string(), ".", random(), random(), ".tmp");
  try {
    make(own);
    // On NFS, replacing a file breaks it for a machine that has it open.
    if (try_open(path)) {
      remove_path(own);
      return true;
    }
    rename_path(own, path);
  } catch (...) {
    remove_tree(own);
    throw;
  }
  return try_open(path);
}

}  // namespace etude::detail
