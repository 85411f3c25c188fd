// Brings a mirror up to date from its run's folder.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "etude/checkpoint/detail/lock.hpp"
#include "etude/checkpoint/detail/mirror/remote_folder.hpp"
#include "etude/checkpoint/detail/mirror/server_side_copy.hpp"
#include "etude/checkpoint/detail/mirror/upload_stage.hpp"

namespace etude::detail {

/// Changes the mirror only while it holds the latest claim, and deletes only files that its own run has uploaded.
class MirrorUpload {
 public:
  MirrorUpload(RemoteFolder& remote, const FolderLock& lock, NoticeQueue& notices)
      : remote_(remote), store_(remote.store()), lock_(lock), stage_(remote.dir()), copies_(remote, notices) {}

  /// Call at the start, with the mirror's generation if it could be read.
  void begin(std::optional<std::int64_t> generation) {
    generation_at_start_ = generation;
    note_own_files(files_in(remote_.dir(), may_go_stale));
  }

  /// Throws a ForeignMirror if another run has the mirror.
  void run() {
    lock_.require_own_folder();
    const auto [staged, complete] = stage_.add_checkpoints(store_.names());
    const std::optional<RunHistory> history = staged.empty() ? std::nullopt : history_in(stage_.path_of(staged.back()));
    if (!history) {
      return;
    }
    const UploadStage::Versions files = stage_.add_files();
    note_own_files(names_of(files));
    lock_.require_own_folder();

    const RemoteListing before = claimed_ ? checked_listing(*history) : claim(*history);
    copies_.set_sources(set_other_branches_aside(*history, before));
    remote_.copy_files(stage_.files(), remote_.name(), {RemoteFolder::logs()}, RemoteFolder::kCompare);
    if (before.whole.empty() && files.contains(kInitialWeights)) {
      // No checkpoint has these weights, so a run that is resumed from the mirror could not make them again.
      remote_.copy_files(stage_.files(), remote_.name(), {kInitialWeights}, RemoteFolder::kReplace);
      uploaded_[kInitialWeights] = files.at(kInitialWeights);
    }
    for (auto name = staged.rbegin(); name != staged.rend(); ++name) {  // NOLINT(modernize-loop-convert)
      if (history->ranking.keeps(*name) && std::ranges::find(before.whole, *name) == before.whole.end()) {
        upload_checkpoint(*name, before);  // the newest first, since it is worth the most
      }
    }
    const RemoteListing after = checked_listing(*history);  // the uploads may have taken long
    upload_exports(files, after);
    if (complete) {
      prune(*history, after);
    }
    lock_.require_own_folder();
    stage_.clear();
  }

 private:
  static bool may_go_stale(const std::string& name) {
    return is_ranked_export(name) || name == kInitialWeights || name == "summary.json";
  }

  void note_own_files(const std::vector<std::string>& names) {
    std::ranges::copy_if(names, std::inserter(own_files_, own_files_.end()), may_go_stale);
  }

  void put_empty_file(const std::string& name) const {
    remote_.rclone()({"copyto"}, {store_.root() / remote_.run_id(), remote_.path_of(name)});
  }

  /// Storage has no locks. Each run lists the mirror after claiming it, so of two rivals at least one sees the other.
  RemoteListing claim(const RunHistory& history) {
    const RemoteListing listing = remote_.list();
    if (!listing.writers.contains(claim_)) {  // an attempt that seemed to fail may have made the claim
      if (generation_at_start_.value_or(listing.generation) != listing.generation) {
        refuse_other_writer();
      }
      remote_.require_same_run_id(listing);
      // If this run wrote the mirror's newest checkpoint, it also wrote every older checkpoint that exists both there
      // and locally.
      for (std::size_t i = 1; i < listing.whole.size(); ++i) {
        if (store_.has(listing.whole[i])) {
          checked_.insert(listing.whole[i]);
        }
      }
      require_own_checkpoints(history, listing);
      if (!listing.run_ids.contains(remote_.run_id())) {
        put_empty_file(remote_.run_id());
      }
      claim_ = concat(RemoteListing::kWriter, listing.generation + 1, "-", random_id());
      put_empty_file(claim_);
    }
    claimed_ = true;
    return checked_listing(history);
  }

  RemoteListing checked_listing(const RunHistory& history) {
    RemoteListing listing = remote_.list();
    if (listing.empty) {  // someone has emptied the mirror, which is then filled again
      generation_at_start_.reset();
      checked_.clear();
      claimed_ = false;
      throw Error(remote_.name() + " has been emptied");
    }
    if (listing.writers != std::set{claim_}) {
      refuse_other_writer();
    }
    require_own_checkpoints(history, listing);
    return listing;
  }

  [[noreturn]] void refuse_other_writer() const {
    throw ForeignMirror("another run has begun to mirror to " + remote_.name() + ": give each run a folder of its own");
  }

  void require_own_checkpoints(const RunHistory& history, const RemoteListing& listing) {
    for (const std::string& name : listing.whole) {
      if (checked_.contains(name)) {
        continue;
      }
      const std::optional<RunHistory>& theirs = remote_.history_of(name);
      if (theirs && !history.lineage.descends_from(theirs->lineage) && !remote_.retired_here(name, Store::kSetAside) &&
          !remote_.retired_here(name, Store::kDamaged)) {
        remote_.refuse_other_run(name);
      }
      checked_.insert(name);
    }
  }

  /// This comes before the uploads: a folder that had fetched only one of two whole branches would take the other for
  /// another run's. Gives the whole checkpoints that are left.
  std::vector<std::string> set_other_branches_aside(const RunHistory& history, const RemoteListing& listing) {
    std::vector<std::string> left = listing.whole;
    for (const std::string& name : listing.whole) {
      if (history.ranking.keeps(name)) {
        continue;
      }
      if (const std::optional<RunHistory>& theirs = remote_.history_of(name);
          theirs && !history.lineage.descends_from(theirs->lineage)) {
        put_empty_file(name + "/" + RemoteListing::kSetAside);
        remote_.forget(name);
        std::erase(left, name);
      }
    }
    return left;
  }

  void upload_checkpoint(const std::string& name, const RemoteListing& listing) {
    const bool unfinished = std::ranges::find(listing.unfinished, name) != listing.unfinished.end();
    if (unfinished && !begun_.contains(name)) {
      delete_own_files(name);  // the files may belong to another checkpoint of this name, and have the same sizes
    }
    begun_.insert(name);
    copies_.fill(name, stage_.path_of(name));
    remote_.rclone()({"copy", RemoteFolder::kOwnFiles}, {stage_.path_of(name), remote_.path_of(name)});
    remote_.rclone()({"copyto"}, {stage_.path_of(name) / kManifestFile, remote_.path_of(name + "/" + kManifestFile)});
    copies_.add_source(name, stage_.path_of(name));
    remote_.remember(name, history_in(stage_.path_of(name)));
    checked_.insert(name);
  }

  void upload_exports(const UploadStage::Versions& files, const RemoteListing& listing) {
    if (std::ranges::any_of(names_of(files),
                            [&](auto& name) { return is_set_aside_file(name) && !listing.files.contains(name); })) {
      remote_.copy_files(stage_.files(), remote_.name(), {RemoteFolder::set_aside_files()}, RemoteFolder::kKeep);
    }
    std::vector<std::string> changed{RemoteFolder::descriptions()};
    for (const auto& [name, version] : files) {
      if (is_export(name) && (!listing.files.contains(name) || uploaded_[name] != version)) {
        changed.push_back(name);
      }
    }
    remote_.copy_files(stage_.files(), remote_.name(), changed, RemoteFolder::kReplace);
    uploaded_ = files;
    for (const std::string& name : own_files_) {
      if (listing.files.contains(name) && !files.contains(name)) {
        remote_.rclone()({"deletefile"}, {remote_.rclone().remote(name)});
      }
    }
  }

  /// Deletes the checkpoints that the run has pruned, and marks the checkpoints that it has set aside.
  void prune(const RunHistory& history, const RemoteListing& listing) {
    for (const std::string& name : listing.whole) {
      if (history.ranking.keeps(name)) {
        continue;
      }
      const std::optional<RunHistory>& theirs = remote_.history_of(name);
      if (theirs && history.lineage.descends_from(theirs->lineage) && !history.spared.contains(name) &&
          !store_.has(name, Store::kSetAside)) {
        remote_.rclone()({"deletefile"}, {remote_.path_of(name + "/" + kManifestFile)});
        delete_own_files(name);
      } else {
        put_empty_file(name + "/" + RemoteListing::kSetAside);
      }
      remote_.forget(name);
    }
    for (const std::string& name : listing.unfinished) {
      delete_own_files(name);
    }
  }

  void delete_own_files(const std::string& checkpoint) const {
    remote_.rclone()({"delete", RemoteFolder::kOwnFiles}, {remote_.path_of(checkpoint)});
  }

  RemoteFolder& remote_;
  const Store& store_;
  const FolderLock& lock_;
  UploadStage stage_;
  ServerSideCopy copies_;
  std::optional<std::int64_t> generation_at_start_;
  std::string claim_;
  bool claimed_ = false;
  /// The mirror's checkpoints that are known to be this run's, and the files that it may delete there.
  std::set<std::string> checked_;
  std::set<std::string> own_files_;
  std::set<std::string> begun_;
  /// The files at the top, as they were last uploaded.
  UploadStage::Versions uploaded_;
};

}  // namespace etude::detail
