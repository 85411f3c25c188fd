// A run's folder in object storage: its files, and the run that owns them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/checkpoint/detail/history.hpp"
#include "etude/checkpoint/detail/mirror/rclone.hpp"
#include "etude/checkpoint/detail/run_files.hpp"
#include "etude/checkpoint/detail/store.hpp"

namespace etude::detail {

/// The mirror is another run's, or has become so. Trying again would not help.
class ForeignMirror : public InputError {
 public:
  using InputError::InputError;
};

/// Storage has no rename, so there a checkpoint is committed by its manifest, which is uploaded last and deleted first,
/// and set aside by an empty file in it. Two more kinds of empty file lie beside the checkpoints: `mirror-of-<id>`, on
/// both sides, names the run, and `writer-<generation>-<id>` the call to `fit` that may change the mirror.
struct RemoteListing {
  static constexpr std::string_view kRunId = "mirror-of-";
  static constexpr std::string_view kWriter = "writer-";
  static constexpr const char* kSetAside = "set-aside";

  /// Takes the lines of `rclone lsf`, three levels deep.
  explicit RemoteListing(const std::string& text) {
    std::map<std::string, std::set<std::string>> checkpoints;
    for (const std::string& line : split(text, '\n')) {
      const std::vector<std::string> parts = split(line, '/');
      if (parts.back().empty() && parts.size() <= 3) {
        continue;  // a folder, whose content is listed too
      }
      empty = false;
      if (parts.size() == 1) {
        files.insert(line);
      } else if (parts[0] == "checkpoints" && parts.size() == 2) {
        add_id(parts[1]);
      } else if (parts[0] == "checkpoints" && Store::is_name(parts[1])) {
        checkpoints[parts[1]].insert(parts[2]);
      }
    }
    for (const auto& [name, content] : checkpoints) {
      last_serial = std::max<std::int64_t>(last_serial, std::stoll(name));
      if (!content.contains(kSetAside) && std::ranges::any_of(content, Store::is_own_file)) {
        (content.contains(kManifestFile) ? whole : unfinished).push_back(name);
      }
    }
    std::ranges::sort(whole, std::greater(), [](const std::string& name) { return std::stoll(name); });
  }

  void add_id(const std::string& name) {
    if (name.starts_with(kRunId)) {
      run_ids.insert(name);
    }
    const std::int64_t own = number_after(kWriter, name.substr(0, name.rfind('-'))).value_or(0);
    if (own > generation) {
      generation = own;
      writers.clear();
    }
    if (own > 0 && own == generation) {
      writers.insert(name);
    }
  }

  bool empty = true;
  /// The files beside `checkpoints/`.
  std::set<std::string> files{};
  /// The checkpoints that are not set aside. `whole` has the newest first.
  std::vector<std::string> whole{};
  std::vector<std::string> unfinished{};
  std::int64_t last_serial = 0;
  std::set<std::string> run_ids{};
  /// The highest generation, and the writers that have claimed that generation.
  std::int64_t generation = 0;
  std::set<std::string> writers{};
};

class RemoteFolder {
 public:
  /// Patterns for `copy_files`.
  static std::string logs() { return concat("{", kDescriptionNames, ",*.json,metrics.jsonl,tensorboard/**}"); }
  static std::string descriptions() { return concat("{", kDescriptionNames, ",*.json}"); }
  static std::string set_aside_files() { return concat("{model.pt*,", kDescriptionNames, ",*.json}.[0-9]*"); }

  /// rclone's filter for a checkpoint's own files, apart from its manifest.
  static constexpr const char* kOwnFiles =
      R"(--include=/{{state\.json|(model|model\.frozen|optimizer|average|best|extras)\.[0-9]+\.safetensors}})";

  /// What to do about a file that is there already. Some storage keeps neither times nor checksums, and rclone then
  /// compares sizes alone, so `compare` is only for files that grow.
  static constexpr const char* kKeep = "--ignore-existing";
  static constexpr const char* kCompare = "--ignore-existing=false";
  static constexpr const char* kReplace = "--ignore-times";
  static constexpr const char* kVerify = "--checksum";

  explicit RemoteFolder(const CheckpointOptions& options)
      : dir_(std::filesystem::absolute(options.dir)), store_(dir_), rclone_(options.mirror) {}

  /// The run's local folder.
  const std::filesystem::path& dir() const { return dir_; }
  const Store& store() const { return store_; }
  const Rclone& rclone() const { return rclone_; }
  std::string name() const { return rclone_.remote(""); }
  std::string path_of(const std::string& checkpoint) const { return rclone_.remote("checkpoints/" + checkpoint); }
  void cancel() { rclone_.cancel(); }

  /// Throws if the storage has no such bucket, or holds files of no run.
  RemoteListing list() const {
    const std::optional<std::string> text = rclone_.if_found({"lsf", "--recursive", "--max-depth=3"}, {name()});
    if (!text) {
      require_bucket();
    }
    RemoteListing listing(text.value_or(""));
    if (!listing.empty && listing.run_ids.empty() && listing.whole.empty()) {
      throw ForeignMirror(name() + " holds other files, which the mirror might replace: name a new folder");
    }
    return listing;
  }

  /// Whether the storage has one of the features that `rclone backend features` lists.
  bool has_feature(const std::string& feature) const {
    return description().value(nlohmann::json::json_pointer("/Features/" + feature), false);
  }

  /// False for an encrypted remote, for example.
  bool has_checksums() const { return !description().value("Hashes", nlohmann::json()).empty(); }

  /// Copies the files that match, and deletes none.
  void copy_files(const std::string& from, const std::string& to, const std::vector<std::string>& patterns,
                  const char* existing) const {
    std::vector<std::string> verb{"copy", existing};
    std::ranges::transform(patterns, std::back_inserter(verb), [](auto& pattern) { return "--include=/" + pattern; });
    rclone_(verb, {from, to});
  }

  /// The history of a whole checkpoint on the mirror; nothing if its state is damaged.
  const std::optional<RunHistory>& history_of(const std::string& checkpoint) {
    if (!histories_.contains(checkpoint)) {
      const std::string state = rclone_({"cat"}, {path_of(concat(checkpoint, "/", kStateFile))});
      try {
        histories_[checkpoint] = RunHistory::from_json(parse_exact(state).at("checkpoints"));
      } catch (const std::exception&) {
        histories_[checkpoint] = std::nullopt;
      }
    }
    return histories_.at(checkpoint);
  }

  /// Saves reading back the history of a checkpoint that is being uploaded.
  void remember(const std::string& checkpoint, std::optional<RunHistory> history) {
    histories_[checkpoint] = std::move(history);
  }

  void forget(const std::string& checkpoint) { histories_.erase(checkpoint); }

  /// Whether the local folder has retired this checkpoint, or a descendant, with this suffix.
  bool retired_here(const std::string& checkpoint, std::string_view suffix) {
    return std::ranges::any_of(store_.retired(suffix), [&](const std::filesystem::path& path) {
      const std::optional<RunHistory> own = history_in(path);
      const std::optional<RunHistory>& theirs = history_of(checkpoint);
      return own && theirs ? own->lineage.descends_from(theirs->lineage)
                           : path.filename().string().starts_with(checkpoint + ".");
    });
  }

  /// The name of the local file that identifies the run, which is made if there is none.
  std::string run_id() const {
    const auto found =
        files_in(store_.root(), [](const std::string& file) { return file.starts_with(RemoteListing::kRunId); });
    if (!found.empty()) {
      return found.front();
    }
    std::string made = concat(RemoteListing::kRunId, random_id());
    save_text(store_.root() / made, "");
    return made;
  }

  /// Trained weights without a checkpoint cannot be resumed, and only their own run may replace them.
  void require_no_orphans(const RemoteListing& listing) const {
    const auto is_trained = [](const std::string& file) { return is_export(file) && file != kInitialWeights; };
    if (listing.whole.empty() && std::ranges::any_of(listing.files, is_trained) &&
        !listing.run_ids.contains(run_id())) {
      throw ForeignMirror(name() + " holds another run's weights, and no checkpoint to resume: name a new folder");
    }
  }

  /// Checkpoints that were saved without a lineage can be told apart only by the run's id.
  void require_same_run_id(const RemoteListing& listing) const {
    require_no_orphans(listing);
    if (!listing.whole.empty() && !listing.run_ids.empty() && !listing.run_ids.contains(run_id())) {
      refuse_other_run("");
    }
  }

  [[noreturn]] void refuse_other_run(const std::string& checkpoint) const {
    throw ForeignMirror(concat(name(), " holds another run than ", dir_.string(), " does",
                               checkpoint.empty() ? "" : ", since their ways parted before its " + checkpoint,
                               ": mirror to another folder, or resume into an empty one"));
  }

 private:
  /// What rclone says of the storage's abilities.
  nlohmann::json description() const {
    const auto parsed = nlohmann::json::parse(rclone_({"backend", "features"}, {name()}), nullptr, false);
    return parsed.is_object() ? parsed : nlohmann::json::object();
  }

  /// In object storage, a folder that is not there is empty, and only a bucket can be missing.
  void require_bucket() const {
    const std::string whole = name();
    const std::size_t colon = whole.find(':', 1);
    if (colon == std::string::npos || whole.find('/') < colon) {
      return;  // a local path
    }
    const std::string bucket = whole.substr(0, whole.find('/', colon + 2));
    if (has_feature("BucketBased") && !rclone_.if_found({"lsf", "--max-depth=1", "--dirs-only"}, {bucket})) {
      throw InputError(concat("there is no bucket ", bucket, " for the mirror: correct its name, or create it"));
    }
  }

  std::filesystem::path dir_;
  Store store_;
  Rclone rclone_;
  std::map<std::string, std::optional<RunHistory>> histories_;
};

}  // namespace etude::detail
