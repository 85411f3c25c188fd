// Watches the collectives that are queued on a GPU.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <chrono>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>

#include "etude/parallel/roll_call.hpp"

namespace etude::detail {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// A collective that cannot end blocks the host at its next wait for the device. That may be in the user's code or
/// inside an operator, where no time limit can be set, so a thread watches the collectives themselves.
class DeviceWatchdog {
 public:
  /// `give_up(symptom)` is called on that thread, once, when a collective has failed, has been the oldest for `timeout`
  /// seconds, or is still queued after the roll was called.
  DeviceWatchdog(RollCall& roll, double timeout, std::function<void(const std::string&)> give_up)
      : roll_(roll), timeout_(timeout), give_up_(std::move(give_up)) {}

  DeviceWatchdog(const DeviceWatchdog&) = delete;
  DeviceWatchdog& operator=(const DeviceWatchdog&) = delete;

  ~DeviceWatchdog() {
    {
      const std::scoped_lock lock(mutex_);
      closed_ = true;
    }
    closing_.notify_all();
    if (thread_.joinable()) {
      thread_.join();
    }
  }

  void track(WorkPtr work, at::Device device) {
    const std::scoped_lock lock(mutex_);
    drop_completed();
    queued_.push_back(std::move(work));
    if (!thread_.joinable()) {
      thread_ = std::thread([this, device] { run(device); });
    }
  }

  /// Whether every collective has ended well.
  bool idle() {
    const std::scoped_lock lock(mutex_);
    drop_completed();
    return queued_.empty();
  }

  std::deque<WorkPtr> queued() {
    const std::scoped_lock lock(mutex_);
    return queued_;
  }

 private:
  void run(at::Device device) {
    std::optional<std::string> symptom;
    std::optional<c10::DeviceGuard> on_device;  // or asking about an event would open a context on device 0
    try {
      on_device.emplace(device);
      std::unique_lock lock(mutex_);
      while (!symptom && !closing_.wait_for(lock, std::chrono::milliseconds(100), [this] { return closed_; })) {
        symptom = look();
      }
    } catch (const std::exception&) {
      return;  // the device itself has failed, which the training thread hears of at its next call
    }
    if (symptom) {
      give_up_(*symptom);
    }
  }

  std::optional<std::string> look() {
    drop_completed();
    roll_.set_device_waiting(!queued_.empty());
    if (queued_.empty()) {
      return std::nullopt;
    }
    if (queued_.front()->exception()) {
      return "lost a connection";
    }
    if (roll_.verdict() || since_progress_.seconds() > timeout_) {
      return concat("waited ", std::llround(since_progress_.seconds()), " s for its device");
    }
    return std::nullopt;
  }

  void drop_completed() {
    while (!queued_.empty() && queued_.front()->isCompleted() && !queued_.front()->exception()) {
      queued_.pop_front();
      since_progress_.lap();
    }
    if (queued_.empty()) {
      since_progress_.lap();
    }
  }

  RollCall& roll_;
  double timeout_;
  std::function<void(const std::string&)> give_up_;
  std::mutex mutex_;
  std::condition_variable closing_;
  bool closed_ = false;
  std::deque<WorkPtr> queued_;
  Stopwatch since_progress_;
  std::thread thread_;
};

}  // namespace etude::detail
