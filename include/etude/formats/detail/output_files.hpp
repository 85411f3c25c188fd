// Writes several files, all or none, and never over a file that they are made from.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "etude/formats/files.hpp"

namespace etude::detail {

/// Each file is filled under a name of its own beside its place, and `commit` renames them all. Without `commit`,
/// nothing remains.
class OutputFiles {
 public:
  OutputFiles() = default;
  OutputFiles(const OutputFiles&) = delete;
  OutputFiles& operator=(const OutputFiles&) = delete;
  ~OutputFiles() {
    for (const Output& output : outputs_) {
      std::remove(output.aside.c_str());
    }
    for (; !folders_.empty(); folders_.pop_back()) {
      ::rmdir(folders_.back().c_str());
    }
  }

  /// Names an input, which no output may be.
  void protect(const std::filesystem::path& input) {
    for (const Output& output : outputs_) {
      require_apart(input, output.path);
    }
    inputs_.push_back(input);
  }

  /// Calls `fill(file)` on the file that will become `path`. The folder is made if need be.
  template <class Fill>
  void write(const std::filesystem::path& path, const Fill& fill) {
    make_folders(path.parent_path());
    require_free(path);
    std::filesystem::path aside = unused_name(path);
    const File file(aside, O_RDWR | O_CREAT | O_EXCL);
    outputs_.push_back({path, std::move(aside)});
    fill(file);
    file.sync();
  }

  /// If one rename fails, the files that were there before are put back.
  void commit() {
    std::vector<std::filesystem::path> earlier;
    try {
      for (const Output& output : outputs_) {
        earlier.push_back(&output == &outputs_.back() ? "" : second_name(output.path));
        rename_path(output.aside, output.path);
      }
    } catch (const Error&) {
      restore(earlier);
      throw;
    }
    folders_.clear();
    for (const std::filesystem::path& name : earlier) {
      std::remove(name.c_str());
    }
    for (const Output& output : std::exchange(outputs_, {})) {
      sync_folder(std::filesystem::absolute(output.path).parent_path());
    }
  }

 private:
  struct Output {
    std::filesystem::path path;
    std::filesystem::path aside;
  };

  static void require_apart(const std::filesystem::path& input, const std::filesystem::path& output) {
    if (std::error_code code; std::filesystem::equivalent(input, output, code)) {
      throw InputError(concat("the output ", output.string(), " is the input ", input.string(),
                              ", which is never written over: name another output"));
    }
  }

  void require_free(const std::filesystem::path& path) const {
    std::error_code code;
    if (!path.has_filename() ||
        (std::filesystem::exists(path, code) && !std::filesystem::is_regular_file(path, code))) {
      throw InputError("the output '" + path.string() + "' is not a plain file: name a file to write");
    }
    for (const std::filesystem::path& input : inputs_) {
      require_apart(input, path);
    }
    for (const Output& output : outputs_) {
      if (std::filesystem::weakly_canonical(output.path, code) == std::filesystem::weakly_canonical(path, code)) {
        throw InputError("two files would both be written to " + path.string() + ": give the inputs different names");
      }
    }
  }

  void make_folders(const std::filesystem::path& folder) {
    if (std::error_code code; folder.has_relative_path() && !std::filesystem::exists(folder, code)) {
      make_folders(folder.parent_path());
      make_folder(folder);
      folders_.push_back(folder);
    }
  }

  /// Threads and processes that write the same path at once each have a name of their own.
  static std::filesystem::path unused_name(const std::filesystem::path& path) {
    static std::atomic<std::uint64_t> count = 0;
    std::filesystem::path name;
    for (std::error_code code; name.empty() || std::filesystem::exists(std::filesystem::symlink_status(name, code));) {
      name = concat(path.string(), ".", ::getpid(), "-", count++, ".tmp");
    }
    return name;
  }

  /// Keeps the file that is at `path`, if any, under another name. Some file systems have no hard links.
  static std::filesystem::path second_name(const std::filesystem::path& path) {
    if (std::error_code code; !std::filesystem::exists(path, code)) {
      return {};
    }
    std::filesystem::path name = unused_name(path);
    if (::link(path.c_str(), name.c_str()) != 0) {
      copy_path(path, name);
    }
    return name;
  }

  void restore(const std::vector<std::filesystem::path>& earlier) const {
    for (std::size_t i = 0; i < earlier.size(); ++i) {
      std::error_code code;
      if (!earlier[i].empty()) {
        std::filesystem::rename(earlier[i], outputs_[i].path, code);
        if (!code) {
          std::remove(earlier[i].c_str());  // a rename between two links to one file leaves both
        }
      } else if (!std::filesystem::exists(outputs_[i].aside, code)) {
        std::remove(outputs_[i].path.c_str());
      }
    }
  }

  std::vector<std::filesystem::path> inputs_;
  std::vector<Output> outputs_;
  std::vector<std::filesystem::path> folders_;  // made here, outermost first
};

}  // namespace etude::detail
