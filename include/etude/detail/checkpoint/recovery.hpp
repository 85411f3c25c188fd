// Chooses the checkpoint that a run goes on from, and puts its folder in order.
#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "etude/detail/checkpoint/export.hpp"
#include "etude/detail/checkpoint/retention.hpp"
#include "etude/detail/checkpoint/store.hpp"

namespace etude::detail {

/// The checkpoint in a run's folder with the highest serial; or the path itself, if that is no run's folder.
inline std::filesystem::path newest_in(const std::filesystem::path& path) {
  const Store store(path);
  std::error_code code;
  const std::vector<std::string> names = std::filesystem::is_directory(path, code) ? store.names() : decltype(names){};
  return names.empty() ? path : store.path_of(names.back());
}

/// Making one only reads, so a run that is then refused has changed nothing.
class Recovery {
 public:
  explicit Recovery(const CheckpointOptions& options) : options_(options), store_(options.dir) {
    if (options.resume) {
      find_newest();
    }
    if (!options.resume_from.empty()) {
      // As given: the working folder of a restart may be another.
      origin_ = (options.resume_from / "").lexically_normal().parent_path().string();
      if (!chosen_ || book().at("origin") != origin_) {
        take_named();
      }
    } else if (chosen_) {
      origin_ = book().at("origin");
    } else if (!damaged_.empty()) {
      throw InputError(concat("no checkpoint in ", store_.root().string(), " is whole: ", damaged_.front().why,
                              ". Restore one from a backup, or turn resume off to start afresh"));
    }
    if (chosen_) {
      read_ranking();
    }
  }

  /// Verified; nothing if the run starts afresh.
  const std::optional<CheckpointReader>& chosen() const { return chosen_; }
  /// Empty unless the chosen one is in the run's own folder.
  const Retention& ranking() const { return ranking_; }
  /// The `resume_from` that this line of checkpoints began with.
  const std::string& origin() const { return origin_; }

  /// Sets aside all that does not belong to the run's past, so that it is neither resumed nor pruned, and says so.
  std::vector<std::string> tidy() const {
    std::vector<std::string> warnings;
    store_.sweep();
    for (const Damage& damage : damaged_) {
      store_.retire(damage.name, ".damaged");
      warnings.push_back(
          concat("the checkpoint ", damage.name, " is damaged, and now has the suffix .damaged: ", damage.why));
    }
    if (!lost_.empty()) {
      warnings.push_back("these ranked checkpoints are gone, and no longer count: " + list_of(lost_));
    }
    if (chosen_ && !named_) {
      return warnings;
    }
    std::vector<std::string> others = store_.names();
    std::erase_if(others, [&](const std::string& name) { return ranking_.keeps(name); });
    for (std::string& name : others) {
      store_.retire(name, ".set-aside");
      name += ".set-aside";
    }
    for (const std::filesystem::path& file : exported_files(options_.dir)) {
      others.push_back(set_aside(file).filename().string());
    }
    if (!others.empty()) {
      warnings.push_back(
          concat("set aside what an earlier run left in ", options_.dir.string(), ": ", list_of(others)));
    }
    return warnings;
  }

 private:
  struct Damage {
    std::string name;
    std::string why;
  };

  const nlohmann::json& book() const { return chosen_->values().at("checkpoints"); }

  void find_newest() {
    for (std::vector<std::string> names = store_.names(); !names.empty() && !chosen_; names.pop_back()) {
      try {
        chosen_.emplace(store_.path_of(names.back())).verify();
      } catch (const Damaged& damage) {
        chosen_.reset();
        damaged_.push_back({names.back(), damage.what()});
      }
    }
  }

  void take_named() {
    std::error_code code;
    const bool bare = !std::filesystem::exists(options_.resume_from, code);
    const std::filesystem::path path = bare ? store_.root() / options_.resume_from : newest_in(options_.resume_from);
    if (!std::filesystem::exists(path / kManifestFile, code)) {
      throw InputError(
          concat(options_.resume_from.string(), " is no checkpoint to resume from: name a folder in a ",
                 "run's checkpoints/. To start from a file of weights, use init_param or load_pretrained"));
    }
    chosen_.emplace(path).verify();
    named_ = true;
  }

  void read_ranking() {
    const std::filesystem::path path = std::filesystem::canonical(chosen_->place());
    if (path.parent_path() != std::filesystem::canonical(store_.root())) {
      return;  // the other run's checkpoints are not this one's to keep or to prune
    }
    ranking_.entries = book().at("kept");
    ranking_.entries.back().name = path.filename().string();
    CheckpointOptions earlier = options_;
    earlier.criteria = criteria_in(book().at("criteria"));
    if (json_of(options_.criteria) != book().at("criteria") && !ranking_.best_by_any(earlier).empty()) {
      throw InputError(concat("cannot resume from ", chosen_->place(), ": its checkpoints were kept by the criteria ",
                              book().at("criteria").dump(), ", not ", json_of(options_.criteria).dump(),
                              ". Put those back, or resume from it into a new folder, which ranks afresh"));
    }
    std::erase_if(ranking_.entries, [&](const Retention::Entry& entry) {
      const bool gone = !std::filesystem::exists(store_.path_of(entry.name));
      if (gone && !entry.scores.empty()) {
        lost_.push_back(entry.name);
      }
      return gone;
    });
  }

  const CheckpointOptions& options_;
  Store store_;
  std::optional<CheckpointReader> chosen_;
  bool named_ = false;
  std::string origin_;
  Retention ranking_;
  std::vector<Damage> damaged_;
  std::vector<std::string> lost_;
};

}  // namespace etude::detail
