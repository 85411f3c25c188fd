// A still copy of a run's folder, for the length of one upload.
#pragma once

#include <sys/stat.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "etude/checkpoint/detail/run_files.hpp"
#include "etude/checkpoint/detail/store.hpp"

namespace etude::detail {

/// Links keep a file for as long as its upload takes, though the run replaces or prunes it meanwhile.
class UploadStage {
 public:
  explicit UploadStage(const std::filesystem::path& dir) : dir_(dir), store_(dir), root_(store_.root() / ".upload") {}

  std::filesystem::path path_of(const std::string& checkpoint) const { return root_ / checkpoint; }
  std::filesystem::path files() const { return root_ / "files"; }
  void clear() const { remove_path(root_); }

  struct Checkpoints {
    /// The newest is last.
    std::vector<std::string> names;
    /// False if the run has pruned an older checkpoint meanwhile.
    bool complete;
  };

  /// Stages the checkpoints of a listing, and nothing else. If the newest of those has been pruned since, the folder is
  /// listed again: an older checkpoint does not know its successors, and would take the mirror for another run's.
  Checkpoints add_checkpoints(std::vector<std::string> listed) const {
    while (true) {
      clear();
      std::vector<std::string> staged;
      std::ranges::copy_if(listed, std::back_inserter(staged), [&](const auto& name) { return add_checkpoint(name); });
      const bool has_newest = !staged.empty() && staged.back() == listed.back();
      std::vector<std::string> now = has_newest ? listed : store_.names();
      if (now == listed) {
        return {staged, staged == listed};
      }
      listed = std::move(now);
    }
  }

  /// Tells a file from the file that replaces it. The time alone would not: the file system's clock may tick only once
  /// a second, and `model.pt.recommended` moves between files that were written together.
  struct Version {
    std::uint64_t inode = 0;
    std::int64_t seconds = 0;
    std::int64_t nanoseconds = 0;

    bool operator==(const Version&) const = default;
  };

  /// By the files' names.
  using Versions = std::map<std::string, Version>;

  /// Adds the logs and the exports, and gives the top-level files. Call it after adding the checkpoints, which count on
  /// the logs being as long as they were.
  Versions add_files() const {
    make_folder(files());
    const std::vector<std::string> names = files_in(dir_, [](const std::string& name) {
      return name == "metrics.jsonl" || is_model_description(name) || name.ends_with(".json") || is_export(name) ||
             is_set_aside_file(name);
    });
    Versions versions;
    for (const std::string& name : names) {
      if (const std::optional<Version> version = add_file(name)) {
        versions[name] = *version;
      }
    }
    std::error_code missing;
    for (const auto& item : std::filesystem::recursive_directory_iterator(dir_ / "tensorboard", missing)) {
      if (item.is_regular_file()) {
        keep(item.path(), files() / item.path().lexically_relative(dir_), /*grows=*/true);
      }
    }
    return versions;
  }

 private:
  /// Nothing if the run has removed the file first, as it does an outdated average. The version is read before the file
  /// is kept, so a file that is replaced in between is uploaded once more.
  std::optional<Version> add_file(const std::string& name) const {
    struct stat status{};
    ::stat((dir_ / name).c_str(), &status);
    try {
      keep(dir_ / name, files() / name, /*grows=*/name == "metrics.jsonl");
    } catch (const std::filesystem::filesystem_error&) {
      if (std::filesystem::exists(dir_ / name)) {
        throw;
      }
      return std::nullopt;
    }
    return Version{status.st_ino, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  }

  /// False if the checkpoint was pruned first.
  bool add_checkpoint(const std::string& checkpoint) const {
    const std::filesystem::path path = store_.path_of(checkpoint);
    try {
      for (const auto& item : std::filesystem::directory_iterator(path)) {
        if (Store::is_own_file(item.path().filename())) {
          keep(item.path(), path_of(checkpoint) / item.path().filename(), /*grows=*/false);
        }
      }
    } catch (const std::filesystem::filesystem_error&) {
      if (std::filesystem::exists(path)) {
        throw;
      }
    }
    return std::filesystem::exists(path);
  }

  static void keep(const std::filesystem::path& from, const std::filesystem::path& to, bool grows) {
    make_folder(to.parent_path());
    std::error_code unlinkable;
    if (!grows) {
      std::filesystem::create_hard_link(from, to, unlinkable);
    }
    if (grows || unlinkable) {
      const auto time = std::filesystem::last_write_time(from);  // by which rclone tells what has not changed
      std::filesystem::copy_file(from, to);
      std::filesystem::last_write_time(to, time);
    }
  }

  std::filesystem::path dir_;
  Store store_;
  std::filesystem::path root_;
};

}  // namespace etude::detail
