// Carries notices from a background thread to the training thread, which alone may call the reporters.
#pragma once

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

}  // namespace etude::detail
