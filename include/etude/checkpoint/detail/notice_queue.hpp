// Carries notices from a background thread to the training thread, which alone may call the reporters.
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/report.hpp"

namespace etude::detail {

class NoticeQueue {
 public:
  void tell(std::string message, NoticeKind kind = NoticeKind::info) {
    const std::scoped_lock lock(mutex_);
    notices_.push_back({.kind = kind, .message = std::move(message)});
  }

  void warn(std::string message) { tell(std::move(message), NoticeKind::warning); }

  std::vector<Notice> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(notices_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<Notice> notices_;
};

/// The training thread's end of a queue.
class NoticeRelay {
 public:
  explicit NoticeRelay(std::function<void(const Notice&)> tell) : tell_(std::move(tell)) {}

  /// For code that may run on another thread.
  NoticeQueue& queue() { return queue_; }

  void tell(const Notice& notice) const { tell_(notice); }
  void warn(std::string message) const { tell({.kind = NoticeKind::warning, .message = std::move(message)}); }

  void pass_on_queued() {
    for (const Notice& notice : queue_.take()) {
      tell(notice);
    }
  }

 private:
  std::function<void(const Notice&)> tell_;
  NoticeQueue queue_;
};

}  // namespace etude::detail
