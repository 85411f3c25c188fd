// Has the storage copy the files that checkpoints share, so that frozen weights are not uploaded at every save.
#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/checkpoint/detail/file_ids.hpp"
#include "etude/checkpoint/detail/mirror/remote_folder.hpp"
#include "etude/checkpoint/detail/notice_queue.hpp"

namespace etude::detail {

/// A file is copied only from a file with the same id. So the mirror has two independent lines of copies wherever the
/// run's folder has two files, and damage that the storage's checksums do not show stays within one line.
class ServerSideCopy {
 public:
  ServerSideCopy(const RemoteFolder& remote, NoticeQueue& notices) : remote_(remote), notices_(notices) {}

  /// Names the mirror's whole checkpoints that may be copied from, the newest first.
  void set_sources(std::vector<std::string> checkpoints) {
    sources_ = std::move(checkpoints);
    std::erase_if(ids_, [&](const auto& known) { return std::ranges::count(sources_, known.first) == 0; });
  }

  /// Adds a checkpoint that has just been uploaded from the folder `staged`.
  void add_source(const std::string& checkpoint, const std::filesystem::path& staged) {
    sources_.insert(sources_.begin(), checkpoint);
    ids_[checkpoint] = file_ids_in(staged);
  }

  /// Gives a checkpoint on the mirror those files of the folder `staged` that a source has too.
  void fill(const std::string& checkpoint, const std::filesystem::path& staged) {
    FileIds wanted = file_ids_in(staged);
    for (const std::string& source : sources_) {
      if (wanted.empty() || !storage_can_copy()) {
        return;
      }
      std::vector<std::string> files;
      for (const auto& [file, id] : ids_of(source)) {
        if (wanted.contains(file) && wanted.at(file) == id) {
          files.push_back(file);
          wanted.erase(file);
        }
      }
      if (!files.empty()) {
        copy(files, source, checkpoint, staged);
      }
    }
  }

 private:
  /// Without the feature, rclone would download the source and upload it again. Without checksums, rclone would compare
  /// sizes alone, and a damaged source would pass into all later checkpoints of its line.
  bool storage_can_copy() {
    if (!can_copy_) {
      can_copy_ = remote_.has_feature("Copy") && remote_.has_checksums();
    }
    return *can_copy_;
  }

  const FileIds& ids_of(const std::string& checkpoint) {
    if (!ids_.contains(checkpoint)) {
      const std::string manifest = remote_.rclone()({"cat"}, {remote_.path_of(concat(checkpoint, "/", kManifestFile))});
      ids_[checkpoint] = file_ids_of(manifest);
    }
    return ids_.at(checkpoint);
  }

  /// A copy that is missing, or has another size or checksum than the staged file, is uploaded after all.
  void copy(const std::vector<std::string>& files, const std::string& source, const std::string& checkpoint,
            const std::filesystem::path& staged) {
    std::optional<std::string> failure;
    try {
      remote_.copy_files(remote_.path_of(source), remote_.path_of(checkpoint), files, RemoteFolder::kKeep);
    } catch (const Error& error) {
      failure = error.what();  // in an outage, the next call fails too
    }
    remote_.copy_files(staged, remote_.path_of(checkpoint), files, RemoteFolder::kVerify);
    if (failure && !std::exchange(warned_, true)) {
      notices_.warn(
          concat("cannot copy within ", remote_.name(), ", so the frozen weights were uploaded again: ", *failure));
    }
  }

  const RemoteFolder& remote_;
  NoticeQueue& notices_;
  std::vector<std::string> sources_;
  std::map<std::string, FileIds> ids_;  // by checkpoint
  std::optional<bool> can_copy_;
  bool warned_ = false;
};

}  // namespace etude::detail
