// The folder of checkpoints: their names, and the renames that commit and remove them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <iomanip>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "etude/checkpoint/detail/run_files.hpp"
#include "etude/formats/files.hpp"

namespace etude::detail {

/// A committed checkpoint is a folder named `<serial>-update-<n>`. In any other state its name has a suffix.
class Store {
 public:
  static constexpr std::string_view kPartial = ".partial";
  static constexpr std::string_view kPruned = ".pruned";
  static constexpr std::string_view kOtherFiles = ".other-files";
  static constexpr std::string_view kSetAside = ".set-aside";
  static constexpr std::string_view kDamaged = ".damaged";

  explicit Store(const std::filesystem::path& run_dir) : root_(run_dir / "checkpoints") {}

  const std::filesystem::path& root() const { return root_; }
  std::filesystem::path path_of(const std::string& name, std::string_view suffix = "") const {
    return root_ / concat(name, suffix);
  }

  /// Where a checkpoint is written. With the writer's id, no other run can have a folder of this name.
  std::filesystem::path partial_of(const std::string& name, const std::string& writer) const {
    return path_of(name, concat(".", writer, kPartial));
  }

  static std::string name_of(std::int64_t serial, std::int64_t updates) {
    return concat(std::setfill('0'), std::setw(6), serial, kInfix, updates);
  }

  static bool is_name(const std::string& name) {
    const std::size_t infix = name.find(kInfix);
    return infix != std::string::npos && number_after("", name.substr(0, infix)) &&
           number_after(kInfix, name.substr(infix));
  }

  /// The committed checkpoints, oldest first.
  std::vector<std::string> names() const {
    std::vector<std::string> names;
    for (const Entry& entry : entries()) {
      if (entry.suffix.empty()) {
        names.push_back(entry.name);
      }
    }
    return names;
  }

  /// The folders that have been retired with this suffix.
  std::vector<std::filesystem::path> retired(std::string_view suffix) const {
    std::vector<std::filesystem::path> paths;
    for (const Entry& entry : entries()) {
      if (entry.suffix.starts_with(suffix)) {
        paths.push_back(path_of(entry.name, entry.suffix));
      }
    }
    return paths;
  }

  bool has(const std::string& name, std::string_view suffix = "") const {
    std::error_code code;
    return std::filesystem::exists(path_of(name, suffix), code);
  }

  /// The highest serial that any folder here has, or 0.
  std::int64_t last_serial() const {
    const std::vector<Entry> all = entries();
    return all.empty() ? 0 : all.back().serial;
  }

  /// Whether a file belongs to the checkpoint that it is in. Users put other files there, such as their decoding
  /// results.
  static bool is_own_file(const std::string& name) {
    std::vector<std::string> parts = split(name, '.');
    if (name.starts_with("model.frozen.")) {
      parts.erase(parts.begin() + 1);
    }
    return name == "manifest.json" || name == "state.json" ||
           (parts.size() == 3 && number_after("", parts[1]) && parts[2] == "safetensors" &&
            (parts[0] == "model" || parts[0] == "optimizer" || parts[0] == "average" || parts[0] == "best" ||
             parts[0] == "extras"));
  }

  /// Removes pruned checkpoints, and partial checkpoints left by a run that died.
  void sweep() const {
    for (const Entry& entry : entries()) {
      if (entry.suffix.ends_with(kPartial)) {
        remove_path(path_of(entry.name, entry.suffix));
      } else if (entry.suffix == kPruned) {
        remove_pruned(entry.name);
      }
    }
  }

  /// Takes a checkpoint out of the committed ones, in one step.
  void retire(const std::string& name, std::string_view suffix) const {
    set_aside(path_of(name, suffix));  // an earlier checkpoint of that name, which a mirror has given back since
    rename_path(path_of(name), path_of(name, suffix));
  }

 private:
  static constexpr std::string_view kInfix = "-update-";

  struct Entry {
    std::int64_t serial = 0;
    std::string name;
    std::string suffix;
  };

  void remove_pruned(const std::string& name) const {
    const std::filesystem::path folder = path_of(name, kPruned);
    std::error_code code;
    // A link to a checkpoint that a user has moved elsewhere is removed, and the link's target is not.
    if (!std::filesystem::is_symlink(folder, code)) {
      for (const std::string& file : files_in(folder, is_own_file)) {
        remove_path(folder / file);
      }
      if (!std::filesystem::is_empty(folder, code)) {
        set_aside(path_of(name, kOtherFiles));
        rename_path(folder, path_of(name, kOtherFiles));
      }
    }
    remove_path(folder);
  }

  /// An entry that is not named like a checkpoint is someone else's, and is left alone.
  std::vector<Entry> entries() const {
    std::vector<Entry> entries;
    std::error_code code;
    for (const auto& item : std::filesystem::directory_iterator(root_, code)) {
      const std::string whole = item.path().filename().string();
      const std::string name = whole.substr(0, whole.find('.'));
      if (is_name(name)) {
        entries.push_back({std::stoll(name), name, whole.substr(name.size())});
      }
    }
    if (code && code != std::errc::no_such_file_or_directory) {
      fail_to("list", root_, code.value());
    }
    std::ranges::sort(entries, {}, &Entry::serial);
    return entries;
  }

  std::filesystem::path root_;
};

}  // namespace etude::detail
