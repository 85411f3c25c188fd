// Notices when the files behind an index have changed.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "etude/core/detail/checksum.hpp"
#include "etude/data/detail/forms/manifest_file.hpp"

namespace etude::detail {

/// The names in a folder that may be shards, Shar's cuts or NeMo's sharded manifests, in order.
inline std::vector<std::string> shard_names_in(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code code;
  for (const auto& item : std::filesystem::directory_iterator(folder.empty() ? "." : folder, code)) {
    const std::string name = item.path().filename();
    if (!name.starts_with('.') && (has_tar_name(name) || name.starts_with("cuts.") || name.starts_with("manifest_"))) {
      names.push_back(name);
    }
  }
  std::ranges::sort(names);
  return names;
}

/// A file's size and time, or a checksum of a folder's shards' names; empty for a missing or forbidden path.
inline std::string stamp_of(const std::filesystem::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || ::access(path.c_str(), R_OK) != 0) {
    return "";
  }
  if (!S_ISDIR(status.st_mode)) {
    return concat(status.st_size, " ", status.st_mtim.tv_sec, " ", status.st_mtim.tv_nsec);
  }
  Checksum names;
  for (const std::string& name : shard_names_in(path)) {
    names.add(name).add("/");
  }
  return names.text();
}

/// Each file's stamp from before it was read. A relative path stays so, and is looked up from the working folder.
struct Stamps {
  std::map<std::string, std::string> by_path{};

  /// Gives whether the path is there.
  bool watch(const std::filesystem::path& path) {
    if (!by_path.contains(path)) {
      by_path[path] = stamp_of(path);
    }
    std::error_code code;
    return !by_path[path].empty() || std::filesystem::exists(path, code);
  }

  bool are_current() const {
    return std::ranges::all_of(by_path, [](const auto& entry) { return stamp_of(entry.first) == entry.second; });
  }
};

}  // namespace etude::detail
