// Notices when the files behind an index have changed.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "etude/core/detail/checksum.hpp"
#include "etude/data/detail/forms/manifest_file.hpp"
#include "etude/data/detail/index/index_format.hpp"

namespace etude::detail {

/// The names in a folder that may be shards, Shar's cuts or NeMo's sharded manifests, in order.
inline std::vector<std::string> shard_names_in(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code code;
  for (const auto& item : std::filesystem::directory_iterator(folder.empty() ? "." : folder, code)) {
    const std::string name = item.path().filename();
    if (!name.starts_with('.') &&
        (has_tar_name(name) || has_parquet_name(name) || name.starts_with("cuts.") || name.starts_with("manifest_"))) {
      names.push_back(name);
    }
  }
  std::ranges::sort(names);
  return names;
}

/// Whether a file is a tar file, by its name or, where the name leaves that open, by its first header.
inline bool is_tar_file(const std::filesystem::path& path) {
  if (has_tar_name(path)) {
    return !path.filename().string().starts_with("._");  // macOS keeps a file's attributes under such a name
  }
  if (path.has_extension() && lower_case(path.filename()).find(".tar") == std::string::npos) {
    return false;
  }
  try {
    return InputFile(path).read_up_to(257, 5) == "ustar";
  } catch (const InputError&) {
    return false;
  }
}

/// As the last part of a watched path, this stands for the names of the tar files under the folder.
inline constexpr const char* kAllTarFiles = "**";
/// The same for its metadata tables and Parquet files.
inline constexpr const char* kAllPublishedTables = "**tables";

/// A file's size and time, or a checksum of a folder's shards' names; empty for a missing or forbidden path.
inline std::string stamp_of(const std::filesystem::path& path) {
  if (const bool tars = path.filename() == kAllTarFiles; tars || path.filename() == kAllPublishedTables) {
    Checksum all;
    for (const std::filesystem::path& file : files_under(path.parent_path(), tars ? is_tar_file : is_published_table)) {
      all.add(file.native()).add("/");
    }
    return all.text();
  }
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) {
    return "";
  }
  // A corpus may have millions of files, so this spares a second lookup of the path, and a stream.
  const bool owner_may_read = status.st_uid == ::getuid() && (status.st_mode & S_IRUSR) != 0;
  if (!owner_may_read && ::access(path.c_str(), R_OK) != 0) {
    return "";
  }
  if (!S_ISDIR(status.st_mode)) {
    return std::to_string(status.st_size) + " " + std::to_string(status.st_mtim.tv_sec) + " " +
           std::to_string(status.st_mtim.tv_nsec);
  }
  Checksum names;
  for (const std::string& name : shard_names_in(path)) {
    names.add(name).add("/");
  }
  return names.text();
}

/// The stamps of files that only one utterance depends on. There may be millions, so each takes only a few bytes: how
/// its path differs from the last, and a checksum.
class SeparateStamps {
 public:
  void watch(const std::string& path) {
    const std::size_t shared = std::ranges::mismatch(path, last_).in1 - path.begin();
    put_number(bytes_, shared);
    put_text(bytes_, std::string_view(path).substr(shared));
    put_number(bytes_, record_checksum(stamp_of(path)));
    last_ = path;
  }

  void append(const SeparateStamps& other) {
    bytes_ += other.bytes_;
    last_.clear();
  }

  const std::string& bytes() const { return bytes_; }

  /// A file that has gone is no change: its utterance keeps its place in a stored run, and is named when it is read.
  static bool are_current(std::string_view bytes) {
    std::string path;
    for (RecordReader in(bytes); !in.rest().empty();) {
      path = path.substr(0, in.number());
      path += in.text();
      const std::string stamp = stamp_of(path);
      if ((in.number() != record_checksum(stamp) && !stamp.empty()) || !in.good()) {
        return false;
      }
    }
    return true;
  }

 private:
  std::string bytes_;
  std::string last_;
};

/// Each file's stamp from before it was read. A relative path stays so, and is looked up from the working folder.
struct Stamps {
  std::map<std::string, std::string> by_path{};
  /// The bytes of SeparateStamps, in the mapping of an open index.
  std::string_view separate{};

  /// Gives whether the path is there.
  bool watch(const std::filesystem::path& path) {
    if (!by_path.contains(path)) {
      by_path[path] = stamp_of(path);
    }
    std::error_code code;
    return !by_path[path].empty() || std::filesystem::exists(path, code);
  }

  bool are_current() const {
    return std::ranges::all_of(by_path, [](const auto& entry) { return stamp_of(entry.first) == entry.second; }) &&
           SeparateStamps::are_current(separate);
  }
};

}  // namespace etude::detail
