// Watches the collectives that are queued on a GPU.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>

#include "etude/core/detail/scoped_value.hpp"
#include "etude/parallel/detail/comm/failure_detector.hpp"

namespace etude::detail {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// A collective that cannot end blocks the host at its next wait for the device. That may be in the user's code or
/// inside an operator, where no time limit can be set, so a thread watches the collectives themselves.
class DeviceWatchdog {
 public:
  /// `give_up(symptom)` is called on that thread, once, when a collective has failed, has been the oldest for `timeout`
  /// seconds, or is still queued after another rank has given up. `stuck()` follows if giving up does not release the
  /// host from the call that starts a collective.
  DeviceWatchdog(FailureDetector& detector, double timeout, std::function<void(const std::string&)> give_up,
                 std::function<void()> stuck)
      : detector_(detector), timeout_(timeout), give_up_(std::move(give_up)), stuck_(std::move(stuck)) {}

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

  /// Starts a collective, and watches it from then on. NCCL connects on first use, so `start` may itself wait for the
  /// other ranks. Gives null, and starts nothing, if an earlier collective has failed.
  WorkPtr launch(c10::function_ref<WorkPtr()> start, at::Device device) {
    std::unique_lock lock(mutex_);
    drop_completed();
    if (!queued_.empty() && queued_.front()->exception()) {
      return {};
    }
    if (!thread_.joinable()) {
      thread_ = std::thread([this, device] { run(device); });
    }
    const ScopedValue launching(launching_, true);
    WorkPtr work;
    {
      lock.unlock();
      const auto relock = c10::make_scope_exit([&] { lock.lock(); });
      work = start();
    }
    return queued_.emplace_back(std::move(work));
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
      await_release();
    }
  }

  /// After a failure LibTorch may hold a call back for four times this variable, and then lets it go.
  void await_release() {
    const double grace = std::max(5.0, 6e-3 * c10d::getCvarInt({"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"}, 15000));
    const Stopwatch watch;
    std::unique_lock lock(mutex_);
    while (launching_ && !closing_.wait_for(lock, std::chrono::milliseconds(100), [this] { return closed_; })) {
      if (launching_ && watch.seconds() > grace) {
        stuck_();
      }
    }
  }

  std::optional<std::string> look() {
    drop_completed();
    detector_.set_device_waiting(waiting());
    if (!waiting()) {
      return std::nullopt;
    }
    if (!queued_.empty() && queued_.front()->exception()) {
      return "lost a connection";
    }
    if (detector_.diagnosis() || since_progress_.seconds() > timeout_) {
      return concat("waited ", std::llround(since_progress_.seconds()), " s for its device");
    }
    return std::nullopt;
  }

  bool waiting() const { return launching_ || !queued_.empty(); }

  void drop_completed() {
    while (!queued_.empty() && queued_.front()->isCompleted() && !queued_.front()->exception()) {
      queued_.pop_front();
      since_progress_.lap();
    }
    if (!waiting()) {
      since_progress_.lap();
    }
  }

  FailureDetector& detector_;
  double timeout_;
  std::function<void(const std::string&)> give_up_;
  std::function<void()> stuck_;
  std::mutex mutex_;
  std::condition_variable closing_;
  bool closed_ = false;
  bool launching_ = false;
  std::deque<WorkPtr> queued_;
  Stopwatch since_progress_;
  std::thread thread_;
};

}  // namespace etude::detail
