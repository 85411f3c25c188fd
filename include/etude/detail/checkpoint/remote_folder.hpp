// A run's folder in object storage, and the copying to and from it.
#pragma once

#include <random>
#include <set>

#include "etude/detail/checkpoint/rclone.hpp"
#include "etude/detail/checkpoint/store.hpp"
#include "etude/detail/checkpoint/write_files.hpp"

namespace etude::detail {

/// Storage has no rename, so there a checkpoint is committed by its manifest, which is uploaded last and deleted first.
/// An empty file named after the run, kept on both sides, stops one run from pruning another's checkpoints.
class RemoteFolder {
 public:
  explicit RemoteFolder(const CheckpointOptions& options)
      : dir_(std::filesystem::absolute(options.dir)),
        store_(dir_),
        stage_(store_.root() / ".upload"),
        rclone_(options.mirror) {}

  std::string name() const { return rclone_.remote(""); }
  void cancel() { rclone_.cancel(); }

  /// Downloads the run if the storage is ahead of this folder, and says whether it was.
  bool fetch(bool resume) {
    const Listing listing = list();
    const std::vector<std::string> own = store_.names();
    if (!resume && !listing.whole.empty()) {
      throw InputError(name() + " holds a run, and resume is off: mirror this one to another folder");
    }
    if (own.empty()) {
      adopt(listing.mark);
    }
    require_own(listing);
    if (listing.whole.empty()) {
      return false;
    }
    if (!own.empty() && serial_of(*listing.whole.rbegin()) <= store_.last_serial()) {
      return false;
    }
    rclone_(filtered("copy", {kLogs, kWeights}), {name(), dir_});
    for (const std::string& checkpoint : listing.whole) {
      if (!std::filesystem::exists(store_.path_of(checkpoint))) {
        rclone_({"sync"}, {remote(checkpoint), store_.path_of(checkpoint, Store::kPartial)});
        rename_path(store_.path_of(checkpoint, Store::kPartial), store_.path_of(checkpoint));
      }
    }
    return true;
  }

  /// Makes the storage hold what this folder holds now.
  void upload() {
    const std::vector<std::string> own = store_.names();
    if (own.empty()) {
      return;
    }
    remove_path(stage_);
    std::vector<std::string> staged;
    std::ranges::copy_if(own, std::back_inserter(staged),
                         [&](const std::string& checkpoint) { return stage(checkpoint); });
    stage_logs();  // after the checkpoints, which count on the logs being as long as they were
    const Listing listing = list();
    require_own(listing);
    if (listing.mark != mark()) {
      rclone_({"copyto"}, {store_.root() / mark(), remote(mark())});
    }
    rclone_(filtered("sync", {kLogs}), {stage_ / "files", name()});
    std::ranges::reverse(staged);  // the newest is worth the most
    for (const std::string& next : staged) {
      if (!listing.whole.contains(next)) {
        rclone_({"sync", concat("--exclude=/", kManifestFile)}, {stage_ / next, remote(next)});
        rclone_({"copyto"}, {stage_ / next / kManifestFile, remote(concat(next, "/", kManifestFile))});
      }
    }
    rclone_(filtered("sync", {kWeights}), {stage_ / "files", name()});
    for (const std::string& checkpoint : listing.all) {
      if (staged.size() == own.size() && std::ranges::find(own, checkpoint) == own.end()) {
        rclone_({"delete", concat("--include=/", kManifestFile)}, {remote(checkpoint)});
        rclone_({"delete", "--rmdirs"}, {remote(checkpoint)});
      }
    }
    remove_path(stage_);
  }

 private:
  static constexpr const char* kMark = "mirror-of-";
  static constexpr const char* kLogs = "/{config.yaml,*.json,metrics.jsonl,tensorboard/**}";
  static constexpr const char* kWeights = "/model.pt*";

  struct BySerial {
    bool operator()(const std::string& a, const std::string& b) const {
      return std::pair(serial_of(a), a) < std::pair(serial_of(b), b);
    }
  };

  struct Listing {
    std::string mark{};
    std::set<std::string> all{};
    std::set<std::string, BySerial> whole{};
  };

  static std::int64_t serial_of(const std::string& checkpoint) { return std::stoll(checkpoint); }
  std::string remote(const std::string& path) const { return rclone_.remote("checkpoints/" + path); }

  static std::vector<std::string> filtered(const std::string& verb, const std::vector<std::string>& patterns) {
    std::vector<std::string> arguments{verb};
    std::ranges::transform(patterns, std::back_inserter(arguments),
                           [](auto& pattern) { return "--include=" + pattern; });
    return arguments;
  }

  Listing list() const {
    Listing listing;
    for (const std::string& path : split(rclone_({"lsf", "--recursive", "--files-only"}, {remote("")}), '\n')) {
      const std::vector<std::string> parts = split(path, '/');
      if (parts.size() == 1 && path.starts_with(kMark)) {
        listing.mark = listing.mark == mark() ? listing.mark : path;
      } else if (parts.size() == 2 && Store::is_name(parts[0])) {
        listing.all.insert(parts[0]);
        if (parts[1] == kManifestFile) {
          listing.whole.insert(parts[0]);
        }
      }
    }
    return listing;
  }

  /// This run's, which is made if it has none.
  std::string mark() const {
    for (const auto& item : std::filesystem::directory_iterator(store_.root())) {
      if (item.path().filename().string().starts_with(kMark)) {
        return item.path().filename();
      }
    }
    std::random_device random;
    std::string made = concat(kMark, &std::hex, random(), random());
    save_text(store_.root() / made, "");
    return made;
  }

  void adopt(const std::string& theirs) const {
    if (!theirs.empty() && theirs != mark()) {
      rename_path(store_.root() / mark(), store_.root() / theirs);
    }
  }

  void require_own(const Listing& listing) const {
    if (listing.mark.empty() && listing.whole.empty() && !rclone_({"lsf", "--files-only"}, {name()}).empty()) {
      throw InputError(name() + " holds other files, which the mirror might replace: name a new folder");
    }
    if (!listing.whole.empty() && !listing.mark.empty() && listing.mark != mark()) {
      throw InputError(concat(name(), " holds another run than ", dir_.string(),
                              " does: mirror to another folder, or resume into an empty one"));
    }
  }

  /// Links keep a file for as long as its upload takes, though the run replaces or prunes it meanwhile.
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

  /// False if it was pruned first.
  bool stage(const std::string& checkpoint) const {
    const std::filesystem::path path = store_.path_of(checkpoint);
    try {
      for (const auto& item : std::filesystem::directory_iterator(path)) {
        keep(item.path(), stage_ / checkpoint / item.path().filename(), /*grows=*/false);
      }
    } catch (const std::filesystem::filesystem_error&) {
      if (std::filesystem::exists(path)) {
        throw;
      }
    }
    return std::filesystem::exists(path);
  }

  void stage_logs() const {
    make_folder(stage_ / "files");
    for (const auto& item : std::filesystem::directory_iterator(dir_)) {
      const std::string file = item.path().filename();
      const bool log = file == "metrics.jsonl";
      if (log || file == "config.yaml" || file.ends_with(".json") ||
          (file.starts_with("model.pt") && !file.ends_with(".tmp"))) {
        keep(item.path(), stage_ / "files" / file, log);
      }
    }
    std::error_code missing;
    for (const auto& item : std::filesystem::recursive_directory_iterator(dir_ / "tensorboard", missing)) {
      if (item.is_regular_file()) {
        keep(item.path(), stage_ / "files" / item.path().lexically_relative(dir_), /*grows=*/true);
      }
    }
  }

  std::filesystem::path dir_;
  Store store_;
  std::filesystem::path stage_;
  Rclone rclone_;
};

}  // namespace etude::detail
