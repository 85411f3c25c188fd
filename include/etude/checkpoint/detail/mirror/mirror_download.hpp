// Brings a run's folder up to date from its mirror.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "etude/checkpoint/detail/mirror/remote_folder.hpp"
#include "etude/checkpoint/detail/recovery.hpp"

namespace etude::detail {

/// Fetches only checkpoints that descend from the folder's own newest checkpoint, and deletes nothing.
class MirrorDownload {
 public:
  MirrorDownload(RemoteFolder& remote, const RemoteListing& listing, const NewestCheckpoint& local,
                 NoticeQueue& notices)
      : remote_(remote),
        store_(remote.store()),
        listing_(listing),
        local_(local),
        own_(local.whole ? std::optional(RunHistory::of(*local.whole)) : std::nullopt),
        notices_(notices) {}

  /// Says whether the folder has a newer checkpoint now.
  bool run() {
    remote_.require_no_orphans(listing_);
    if (store_.names().empty() && !listing_.run_ids.empty() && !listing_.run_ids.contains(remote_.run_id())) {
      rename_path(store_.root() / remote_.run_id(), store_.root() / *listing_.run_ids.begin());
    }
    remote_.require_same_run_id(listing_);
    for (const std::string& name : listing_.whole) {
      const std::optional<RunHistory>& theirs = remote_.history_of(name);
      if (own_ && theirs && own_->lineage.descends_from(theirs->lineage)) {
        restore_missing(*own_);
        return false;
      }
      if (remote_.retired_here(name, Store::kSetAside)) {
        continue;
      }
      if (own_ && theirs && !theirs->lineage.descends_from(own_->lineage)) {
        if (!remote_.retired_here(name, Store::kDamaged)) {
          remote_.refuse_other_run(name);
        }
      } else if (download_whole(name) && theirs) {
        advance_to(name, *theirs);
        return true;
      }
    }
    if (!own_ && !first_damage_.empty()) {
      throw InputError(concat("no checkpoint in ", remote_.name(), " is whole: ", first_damage_,
                              ". Restore one from a backup, or mirror to another folder to start afresh"));
    }
    return false;
  }

 private:
  void download(const std::string& name) const {
    remote_.rclone()({"sync"}, {remote_.path_of(name), store_.path_of(name, Store::kPartial)});
  }

  void commit(const std::string& name) const {
    rename_path(store_.path_of(name, Store::kPartial), store_.path_of(name));
  }

  /// A damaged checkpoint is kept with its suffix, which tells the upload that the run has skipped that checkpoint.
  bool download_whole(const std::string& name) {
    download(name);
    try {
      CheckpointReader(store_.path_of(name, Store::kPartial)).verify();
      return true;
    } catch (const Damaged& damage) {
      first_damage_ = first_damage_.empty() ? damage.what() : first_damage_;
      notices_.warn(concat("the mirror's checkpoint ", name, " is damaged, and is passed over: ", damage.what()));
    }
    if (!store_.has(name, Store::kDamaged)) {
      rename_path(store_.path_of(name, Store::kPartial), store_.path_of(name, Store::kDamaged));
    }
    return false;
  }

  /// The pretrained weights and the checkpoints that the run keeps, and that only the mirror has.
  void restore_missing(const RunHistory& history) const {
    if (std::error_code code; !history.initial.mark.empty() && listing_.files.contains(kInitialWeights) &&
                              !std::filesystem::exists(remote_.dir() / kInitialWeights, code)) {
      remote_.copy_files(remote_.name(), remote_.dir(), {kInitialWeights}, RemoteFolder::kKeep);
    }
    for (const std::string& name : listing_.whole) {
      if (history.ranking.keeps(name) && !store_.has(name)) {
        download(name);
        commit(name);
      }
    }
  }

  /// The newest comes last, so that a kill on the way leaves the folder behind the mirror, to be fetched again.
  void advance_to(const std::string& newest, const RunHistory& theirs) const {
    local_.retire_damaged(store_, notices_);
    if (std::ranges::any_of(listing_.files, is_set_aside_file)) {
      remote_.copy_files(remote_.name(), remote_.dir(), {RemoteFolder::set_aside_files()}, RemoteFolder::kKeep);
    }
    // Another call to `fit`, with rules of its own, has dropped these checkpoints.
    std::vector<std::string> dropped = store_.names();
    std::erase_if(dropped, [&](const std::string& name) { return theirs.ranking.keeps(name); });
    if (!own_ || !dropped.empty()) {
      set_aside_run(remote_.dir(), dropped, "what the mirror's run no longer keeps", notices_);
    }
    if (!own_) {
      set_aside(remote_.dir() / "metrics.jsonl");
      set_aside(remote_.dir() / "tensorboard");
    }
    std::vector<std::string> patterns{RemoteFolder::logs()};
    std::ranges::copy_if(listing_.files, std::back_inserter(patterns),
                         [](const std::string& name) { return is_export(name) && name != kInitialWeights; });
    remove_path(remote_.dir() / kRecommendedWeights);  // rclone may write in place, and so through the link
    remote_.copy_files(remote_.name(), remote_.dir(), patterns, RemoteFolder::kReplace);
    RunHistory older = theirs;
    older.ranking.entries.pop_back();
    restore_missing(older);
    commit(newest);
  }

  RemoteFolder& remote_;
  const Store& store_;
  const RemoteListing& listing_;
  const NewestCheckpoint& local_;
  std::optional<RunHistory> own_;
  NoticeQueue& notices_;
  std::string first_damage_;
};

}  // namespace etude::detail
