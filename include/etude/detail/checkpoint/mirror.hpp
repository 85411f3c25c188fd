// Keeps a run's copy in object storage up to date, on a thread of its own.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "etude/core/report.hpp"
#include "etude/detail/checkpoint/remote_folder.hpp"

namespace etude::detail {

/// Storage that cannot be reached never holds training up: the mirror says so once, and keeps trying.
/// A template for CheckpointManager's reason: a thread's function is an override too.
template <class = void>
class Mirror {
 public:
  explicit Mirror(const CheckpointOptions& options) : options_(options), remote_(options) {}
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;

  ~Mirror() {
    change([&] { closed_ = true; });
    remote_.cancel();
    if (thread_.joinable()) {
      thread_.join();
    }
  }

  /// Call first. Without a checkpoint here, a run that could not look at the storage might be starting over.
  void fetch() {
    try {
      if (remote_.fetch(options_.resume)) {
        tell(NoticeKind::info, "fetched the run from " + remote_.name());
      }
    } catch (const InputError&) {
      throw;
    } catch (const Error& error) {
      if (Store(options_.dir).names().empty() || !options_.resume) {
        throw Error(concat("cannot tell whether ", remote_.name(), " has a run to resume: ", error.what(),
                           ". Mend that, or train without the mirror"));
      }
      tell(NoticeKind::warning,
           concat("cannot read ", remote_.name(), ", so the run goes on from what is here: ", error.what()));
    }
  }

  /// Says that the folder has changed.
  void poke() {
    change([&] {
      ++wanted_;
      if (!thread_.joinable()) {
        thread_ = std::thread([this] { work(); });
      }
    });
  }

  /// Waits this long at most for the storage to have all that was there at the last `poke`.
  bool current_within(std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, patience, [&] { return done_ == wanted_; });
  }

  std::vector<Notice> take_notices() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(notices_, {});
  }

 private:
  void change(const std::function<void()>& action) {
    const std::scoped_lock lock(mutex_);
    action();
    changed_.notify_all();
  }

  void tell(NoticeKind kind, const std::string& message) {
    change([&] { notices_.push_back({.kind = kind, .message = message}); });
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
        remote_.upload();
        if (std::exchange(pause, 0) > 0) {
          tell(NoticeKind::info, "the mirror at " + remote_.name() + " has caught up");
        }
        change([&] { done_ = *round; });
      } catch (const std::exception& error) {
        if (pause == 0) {
          tell(NoticeKind::warning,
               concat("cannot mirror to ", remote_.name(), ", and will keep trying: ", error.what()));
        }
        pause = std::min(std::max(1.0, 2 * pause), options_.mirror.retry_seconds);
      }
    }
  }

  const CheckpointOptions& options_;
  RemoteFolder remote_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::int64_t wanted_ = 0;
  std::int64_t done_ = 0;
  bool closed_ = false;
  std::vector<Notice> notices_;
  std::thread thread_;
};

}  // namespace etude::detail
