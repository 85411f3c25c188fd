// Chooses the checkpoint that a run goes on from, and puts its folder in order.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/checkpoint/detail/history.hpp"
#include "etude/checkpoint/detail/notice_queue.hpp"
#include "etude/checkpoint/detail/recommendation.hpp"
#include "etude/checkpoint/detail/run_files.hpp"
#include "etude/checkpoint/detail/store.hpp"

namespace etude::detail {

/// The checkpoint in a run's folder with the highest serial; or the path itself, if that is no run's folder.
inline std::filesystem::path newest_in(const std::filesystem::path& path) {
  const Store store(path);
  std::error_code code;
  const std::vector<std::string> names = std::filesystem::is_directory(path, code) ? store.names() : decltype(names){};
  return names.empty() ? path : store.path_of(names.back());
}

/// See `recommended_weights`.
inline std::filesystem::path recommended_in(const std::filesystem::path& dir) {
  const auto has = [&](const char* name) {
    std::error_code code;
    return std::filesystem::is_regular_file(dir / name, code);
  };
  if (has(kRecommendedWeights)) {
    for (const std::string& name : files_in(dir, is_export)) {
      if (is_same_export(dir / name, dir / kRecommendedWeights)) {
        return dir / name;  // the link's own name comes last
      }
    }
  }
  if (has(kBestWeights)) {
    return dir / kBestWeights;
  }
  if (!has(kLatestWeights)) {
    return {};
  }
  const std::optional<RunHistory> history = history_in(newest_in(dir));
  return !history || history->ranking.entries.back().may_be_chosen() ? dir / kLatestWeights : "";
}

/// A folder's newest checkpoint that is whole, and the newer, damaged checkpoints.
struct NewestCheckpoint {
  struct Damage {
    std::string name;
    std::string why;
  };

  /// Finds nothing for a run that does not resume. Without `verify`, damage inside the tensors goes unseen.
  static NewestCheckpoint find(const CheckpointOptions& options, bool verify) {
    NewestCheckpoint found{.verified = verify};
    const Store store(options.dir);
    std::vector<std::string> names = options.resume ? store.names() : std::vector<std::string>{};
    for (; !names.empty() && !found.whole; names.pop_back()) {
      try {
        found.whole.emplace(store.path_of(names.back()));
        if (verify) {
          found.whole->verify();
        }
      } catch (const Damaged& damage) {
        found.whole.reset();
        found.damaged.push_back({names.back(), damage.what()});
      }
    }
    return found;
  }

  void retire_damaged(const Store& store, NoticeQueue& notices) const {
    for (const auto& [name, why] : damaged) {
      store.retire(name, Store::kDamaged);
      notices.warn(concat("the checkpoint ", name, " is damaged, and now has the suffix .damaged: ", why));
    }
  }

  std::optional<CheckpointReader> whole{};
  std::vector<Damage> damaged{};
  bool verified = false;
};

/// Sets these checkpoints aside, and with them the folder's exports, and says so. `what` says whose they are.
inline void set_aside_run(const std::filesystem::path& dir, std::vector<std::string> checkpoints,
                          const std::string& what, NoticeQueue& notices) {
  const std::vector<std::string> exports = files_in(dir, is_export);
  if (checkpoints.empty() && exports.empty()) {
    return;
  }
  const std::vector<std::string> files = set_aside_exports(dir, exports);
  for (std::string& name : checkpoints) {
    Store(dir).retire(name, Store::kSetAside);
    name += Store::kSetAside;
  }
  checkpoints.insert(checkpoints.end(), files.begin(), files.end());
  notices.warn(concat("set aside ", what, " in ", dir.string(), ": ", list_of(checkpoints)));
}

/// The constructor only reads, so a run that is then refused has changed nothing.
class Recovery {
 public:
  /// `newest` is empty for a run that does not resume.
  Recovery(const CheckpointOptions& options, NewestCheckpoint newest)
      : options_(options), store_(options.dir), newest_(std::move(newest)), chosen_(newest_.whole) {
    history_.origin = chosen_ ? RunHistory::of(*chosen_).origin : "";
    if (!options.resume_from.empty()) {
      // As given: the working folder of a restart may be another.
      const std::string origin = (options.resume_from / "").lexically_normal().parent_path().string();
      if (std::exchange(history_.origin, origin) != origin) {
        take_named();
      }
    } else if (!chosen_ && !newest_.damaged.empty()) {
      throw InputError(concat("no checkpoint in ", store_.root().string(), " is whole: ", newest_.damaged.front().why,
                              ". Restore one from a backup, or turn resume off to start afresh"));
    }
    if (chosen_) {
      history_.initial = RunHistory::of(*chosen_).initial;
      read_history();
    }
  }

  /// Verified if `newest` was; nothing if the run starts afresh.
  const std::optional<CheckpointReader>& chosen() const { return chosen_; }
  /// The ranking is empty unless the chosen checkpoint is in the run's own folder.
  const RunHistory& history() const { return history_; }

  /// Sets aside all that does not belong to the run's past, so that it is neither resumed nor pruned, and says so.
  void tidy(NoticeQueue& notices) const {
    store_.sweep();
    newest_.retire_damaged(store_, notices);
    if (!lost_.empty()) {
      notices.warn("these ranked checkpoints are gone, and no longer count: " + list_of(lost_));
    }
    const bool goes_on = chosen_ && !named_;
    std::vector<std::string> others = store_.names();
    std::erase_if(others, [&](const std::string& name) {
      return history_.ranking.keeps(name) || (goes_on && !is_foreign(name));
    });
    if (!goes_on || !others.empty()) {
      set_aside_run(options_.dir, others, "what an earlier run left", notices);
    }
    if (!history_.initial.mark.empty() && !fetch_initial_weights()) {
      notices.warn(concat(kInitialWeights, " is gone, so the pretrained weights can no longer be handed on"));
    }
  }

 private:
  /// The file may have been set aside, or be in the folder of the run that this run branches from.
  bool fetch_initial_weights() const {
    const std::filesystem::path own = options_.dir / kInitialWeights;
    if (has_mark(own, history_.initial.mark)) {
      return true;
    }
    if (std::error_code code; std::filesystem::exists(own, code)) {
      set_aside_exports(options_.dir, {kInitialWeights});
    }
    const std::filesystem::path theirs =
        std::filesystem::weakly_canonical(chosen_->place()).parent_path().parent_path();
    for (const std::filesystem::path& dir : {options_.dir, theirs}) {
      for (const std::string& name :
           files_in(dir, [](const std::string& file) { return file.starts_with(kInitialWeights); })) {
        if (has_mark(dir / name, history_.initial.mark)) {
          link_export(dir / name, own);
          return true;
        }
      }
    }
    return false;
  }

  void take_named() {
    std::error_code code;
    const bool bare = !std::filesystem::exists(options_.resume_from, code);
    std::filesystem::path path = bare ? store_.root() / options_.resume_from : newest_in(options_.resume_from);
    // Catching up with the mirror may have just set the checkpoint aside.
    const std::string name = (options_.resume_from / "").parent_path().filename();
    const bool own =
        options_.resume_from == name ||
        std::filesystem::equivalent((options_.resume_from / "").parent_path().parent_path(), store_.root(), code);
    if (own && !store_.has(name) && store_.has(name, Store::kSetAside)) {
      path = store_.path_of(name, Store::kSetAside);
    }
    if (!std::filesystem::exists(path / kManifestFile, code)) {
      throw InputError(
          concat(options_.resume_from.string(), " is no checkpoint to resume from: name a folder in a ",
                 "run's checkpoints/. To start from a file of weights, use init_param or load_pretrained"));
    }
    chosen_.emplace(path);
    if (newest_.verified) {
      chosen_->verify();
    }
    named_ = true;
    const bool is_last = newest_.whole && std::filesystem::equivalent(path, newest_.whole->place(), code) &&
                         std::stoll(std::filesystem::path(newest_.whole->place()).filename()) == store_.last_serial();
    chosen_->set_branch_point(!is_last);
  }

  void read_history() {
    const std::filesystem::path path = std::filesystem::canonical(chosen_->place());
    std::error_code code;
    if (!std::filesystem::equivalent(path.parent_path(), store_.root(), code) || !Store::is_name(path.filename())) {
      return;  // this run neither keeps nor prunes checkpoints that are another run's, or were set aside
    }
    const std::string origin = history_.origin;
    history_ = RunHistory::of(*chosen_);
    history_.origin = origin;
    history_.ranking.entries.back().name = path.filename().string();
    const auto has_ranked = [&](const Criterion& criterion) {
      return !history_.ranking.best(criterion, options_.keep_best).empty();
    };
    if (!options_.criteria.empty() && json_of(options_.criteria) != json_of(history_.criteria) &&
        std::ranges::any_of(history_.criteria, has_ranked)) {
      throw InputError(concat("cannot resume from ", chosen_->place(), ": its checkpoints were kept by the criteria ",
                              json_of(history_.criteria).dump(), ", not ", json_of(options_.criteria).dump(),
                              ". Put those back, or resume from it into a new folder, which ranks afresh"));
    }
    std::erase_if(history_.ranking.entries, [&](const Retention::Entry& entry) {
      const bool gone = !store_.has(entry.name) || is_foreign(entry.name);
      if (gone && !entry.scores.empty()) {
        lost_.push_back(entry.name);
        history_.spared.insert(entry.name);  // a mirror may still have it
      }
      return gone;
    });
  }

  bool is_foreign(const std::string& name) const {
    const std::optional<RunHistory> other = history_in(store_.path_of(name));
    return other && !history_.lineage.descends_from(other->lineage);
  }

  const CheckpointOptions& options_;
  Store store_;
  NewestCheckpoint newest_;
  std::optional<CheckpointReader> chosen_;
  bool named_ = false;
  RunHistory history_;
  std::vector<std::string> lost_;
};

}  // namespace etude::detail
