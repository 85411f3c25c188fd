// Keeps a run's copy in object storage up to date, on a thread of its own.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "etude/checkpoint/detail/mirror/mirror_download.hpp"
#include "etude/checkpoint/detail/mirror/mirror_upload.hpp"

namespace etude::detail {

/// Storage that cannot be reached never holds training up: the mirror says so once, and keeps trying.
/// A template for CheckpointManager's reason: a thread's function is an override too.
template <class = void>
class Mirror {
 public:
  Mirror(const CheckpointOptions& options, const FolderLock& lock, NoticeQueue& notices)
      : options_(options), notices_(notices), remote_(options), upload_(remote_, lock, notices) {}
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;

  ~Mirror() {
    change([&] { closed_ = true; });
    remote_.cancel();
    if (thread_.joinable()) {
      thread_.join();
    }
  }

  /// Call first. Brings the folder up to date from the mirror, and gives the folder's newest checkpoint.
  NewestCheckpoint fetch_newest(bool verify) {
    NewestCheckpoint local = NewestCheckpoint::find(options_, verify);
    return fetch(local) ? NewestCheckpoint::find(options_, verify) : std::move(local);
  }

  /// The highest serial that the mirror had at the start. The run's own have to be higher.
  std::int64_t last_serial() const { return last_serial_; }

  /// Says that the folder has changed.
  void poke() {
    change([&] {
      ++wanted_;
      if (!thread_.joinable()) {
        thread_ = std::thread([this] { work(); });
      }
    });
  }

  /// Waits this long at most for the storage to have all that was there at the last `poke`, or for the mirror to have
  /// been given up. Throws if another run has taken the mirror before this run's first upload.
  bool current_within(std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    const bool current = changed_.wait_for(lock, patience, [&] { return done_ == wanted_ || closed_; });
    if (refusal_) {
      throw InputError(*refusal_);
    }
    return current;
  }

 private:
  /// Says whether the folder may have changed since `local` was found. If the storage cannot be read and the folder
  /// has no checkpoint, the run is refused, since it might be starting over.
  bool fetch(const NewestCheckpoint& local) {
    try {
      const RemoteListing listing = remote_.list();
      if (!options_.resume && !listing.whole.empty()) {
        throw InputError(remote_.name() + " holds a run, and resume is off: mirror this one to another folder");
      }
      const bool fetched = MirrorDownload(remote_, listing, local, notices_).run();
      if (fetched) {
        notices_.tell("fetched the run from " + remote_.name());
      }
      last_serial_ = listing.last_serial;
      refuses_rival_ = true;
      upload_.begin(listing.generation);
      return fetched;
    } catch (const InputError&) {
      throw;
    } catch (const Error& error) {
      if (!local.whole || !std::filesystem::exists(local.whole->place())) {
        throw Error(concat("cannot tell whether ", remote_.name(), " has a run to resume: ", error.what(),
                           ". Mend that, or train without the mirror"));
      }
      notices_.warn(concat("cannot read ", remote_.name(), ", so the run goes on from what is here: ", error.what()));
      upload_.begin(std::nullopt);
      return true;  // a download may have been cut short, so the folder has to be looked at again
    }
  }

  void change(const std::function<void()>& action) {
    const std::scoped_lock lock(mutex_);
    action();
    changed_.notify_all();
  }

  /// The count of pokes to serve, after a pause; nothing at the end.
  std::optional<std::int64_t> next_round(double pause) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::duration<double>(pause), [&] { return closed_; });
    changed_.wait(lock, [&] { return closed_ || done_ < wanted_; });
    return closed_ ? std::nullopt : std::optional(wanted_);
  }

  void work() {
    double pause = 0;
    while (const std::optional<std::int64_t> round = next_round(pause)) {
      try {
        upload_.run();
        refuses_rival_ = false;
        if (std::exchange(pause, 0) > 0) {
          notices_.tell("the mirror at " + remote_.name() + " has caught up");
        }
        change([&] { done_ = *round; });
      } catch (const ForeignMirror& error) {
        give_up(error.what());
      } catch (const FolderLost&) {
        change([&] { closed_ = true; });  // the training thread finds that too
      } catch (const std::exception& error) {
        if (pause == 0) {
          notices_.warn(concat("cannot mirror to ", remote_.name(), ", and will keep trying: ", error.what()));
        }
        pause = std::min(std::max(1.0, 2 * pause), options_.mirror.retry_seconds);
      }
    }
  }

  /// A run that has only just started loses little by being refused. Any other run goes on, in its folder alone.
  void give_up(const std::string& why) {
    if (!refuses_rival_) {
      notices_.warn(concat("the run is no longer mirrored, and goes on in ", options_.dir.string(), " alone: ", why));
    }
    change([&] {
      closed_ = true;
      refusal_ = refuses_rival_ ? std::optional(why) : std::nullopt;
    });
  }

  const CheckpointOptions& options_;
  NoticeQueue& notices_;
  RemoteFolder remote_;
  MirrorUpload upload_;
  std::int64_t last_serial_ = 0;
  bool refuses_rival_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::int64_t wanted_ = 0;
  std::int64_t done_ = 0;
  bool closed_ = false;
  std::optional<std::string> refusal_;
  std::thread thread_;
};

}  // namespace etude::detail
