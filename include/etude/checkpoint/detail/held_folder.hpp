// A run's hold on its folder: the lock and the mirror, which only rank 0 has.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "etude/checkpoint/detail/lock.hpp"
#include "etude/checkpoint/detail/mirror/mirror.hpp"
#include "etude/checkpoint/detail/recovery.hpp"
#include "etude/checkpoint/detail/shared_folder.hpp"
#include "etude/core/detail/stopwatch.hpp"

namespace etude::detail {

/// A template for CheckpointManager's reason.
template <class = void>
class HeldFolder {
 public:
  HeldFolder(const CheckpointOptions& options, const Communicator& communicator, NoticeRelay& notices)
      : options_(options), communicator_(communicator), notices_(notices), store_(options.dir) {}

  /// Collective. Locks the folder and brings it up to date from the mirror. Gives rank 0 the newest checkpoint.
  NewestCheckpoint open() {
    if (communicator_.rank() == 0) {
      make_folder(store_.root());
      writer_id_ = random_id();
      if (!lock_.emplace(store_.root(), writer_id_).held()) {
        notices_.warn(store_.root().string() +
                      " is on a file system without locks: take care that no second run uses it");
      }
    }
    NewestCheckpoint newest;
    if (!options_.mirror.remote.empty()) {
      run_on_rank_zero(communicator_, [&] {
        newest = mirror_.emplace(options_, *lock_, notices_.queue()).fetch_newest(/*verify=*/true);
      });
    } else if (lock_) {
      newest = NewestCheckpoint::find(options_, /*verify=*/true);
    }
    notices_.pass_on_queued();
    return newest;
  }

  /// Rank 0 has these three after `open`. The serial is the highest in the folder or on the mirror.
  const std::optional<FolderLock>& lock() const { return lock_; }
  const std::string& writer_id() const { return writer_id_; }
  std::int64_t last_serial() const { return std::max(store_.last_serial(), mirror_ ? mirror_->last_serial() : 0); }

  /// Throws on rank 0 if the run has lost its folder.
  void require_own() {
    since_check_.lap();
    if (lock_) {
      lock_->require_own_folder();
    }
  }

  /// Throws on rank 0 if the mirror has refused the run, and within a second if the run has lost its folder.
  void poll() {
    if (since_check_.seconds() > 1) {
      require_own();
    }
    if (mirror_) {
      mirror_->current_within(std::chrono::milliseconds(0));
    }
  }

  /// Any thread may call it.
  void wake_mirror() {
    if (mirror_) {
      mirror_->poke();
    }
  }

  /// Collective. Waits for the last upload.
  void close() {
    if (options_.mirror.remote.empty()) {
      return;
    }
    wake_mirror();
    const Stopwatch watch;
    bool current = true;
    wait_for_all(communicator_, [&](auto patience) {
      current = !mirror_ || mirror_->current_within(patience);
      return current || watch.seconds() > options_.mirror.wait_seconds;
    });
    notices_.pass_on_queued();
    if (!current) {
      notices_.warn(
          concat("the mirror at ", options_.mirror.remote, " lacks the end of the run: run it again to upload that"));
    }
  }

 private:
  const CheckpointOptions& options_;
  const Communicator& communicator_;
  NoticeRelay& notices_;
  Store store_;
  std::string writer_id_;
  std::optional<FolderLock> lock_;
  std::optional<Mirror<>> mirror_;
  Stopwatch since_check_;
};

}  // namespace etude::detail
