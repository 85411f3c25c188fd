// Waits for collectives. A collective that fails or does not end becomes an error that names a rank.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <future>
#include <mutex>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>
#include <vector>

#include "etude/core/detail/comm_backend.hpp"
#include "etude/core/detail/cuda/nccl.hpp"
#include "etude/parallel/detail/comm/device_watchdog.hpp"
#include "etude/parallel/detail/comm/failure_detector.hpp"

namespace etude::detail {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

struct WatchdogOptions {
  StorePtr store{};
  StorePtr board{};
  int rank = 0;
  int size = 1;
  double timeout = 600;
  bool first_serves_store = false;
  /// The host's own group, if gradients go through one. Aborting a collective of NCCL's ends that whole group.
  BackendPtr hosts_group{};
};

class Watchdog {
 public:
  explicit Watchdog(const WatchdogOptions& options)
      : options_(options),
        detector_(options.store, options.board, options.rank, options.size),
        device_watchdog_(
            detector_, options.timeout, [this](const std::string& symptom) { break_off("", symptom); },
            [this] { end_process(); }) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  // A backend's destructor would wait for the collectives that can no longer end.
  ~Watchdog() {
    const std::scoped_lock lock(mutex_);
    if (!intact()) {
      std::ranges::for_each(backends_, [](BackendPtr& backend) { backend.release(); });
    }
  }

  double timeout() const { return options_.timeout; }
  bool intact() const { return !broken_; }
  const std::string& activity() const { return activity_; }
  FailureDetector& detector() { return detector_; }

  BackendPtr adopt(BackendPtr backend) {
    const std::scoped_lock lock(mutex_);
    return backends_.emplace_back(std::move(backend));
  }

  void set_activity(const std::string& activity) {
    if (activity != activity_ && intact()) {
      detector_.set_activity(activity_ = activity);
    }
  }

  void require_intact() const {
    if (!intact()) {
      const std::scoped_lock lock(mutex_);  // the process may exit next, so the abort has to be over
      throw Error(reason_);
    }
  }

  /// Waits for a collective on the CPU. After `seconds`, it gives up for `cause`, or else asks who is to blame.
  void await(c10d::Work& work, double seconds, const std::string& cause = "") {
    const Stopwatch watch;
    detector_.set_waiting(true);
    while (!ended(work, cause)) {
      if (detector_.diagnosis() || watch.seconds() > seconds) {
        give_up(cause, concat("waited ", std::llround(watch.seconds()), " s"));
      }
    }
    detector_.set_waiting(false);
  }

  /// Makes a call to NCCL, which throws if it has found a rank gone.
  void call_nccl(c10::function_ref<void()> call) {
    try {
      call();
    } catch (const c10::DistError& error) {
      give_up("", "got \"" + message_of(error) + "\"");
    }
  }

  /// Starts a collective on the device, and watches it until it ends.
  WorkPtr launch(c10::function_ref<WorkPtr()> start, at::Device device) {
    WorkPtr work;
    call_nccl([&] { work = device_watchdog_.launch(start, device); });
    if (!work) {
      give_up("", "lost a connection");
    }
    require_intact();
    return work;
  }

  /// Waits for all collectives on the device.
  void await_device() {
    while (intact() && !device_watchdog_.idle()) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    require_intact();
  }

  /// Also waits until LibTorch's own watchdog has let the collectives go, so that its thread makes no CUDA call as the
  /// process exits.
  void flush() {
    await_device();
    std::vector<BackendPtr> all = backends_;
    all.push_back(options_.hosts_group);
    for (const BackendPtr& backend : all) {
      if (backend && is_nccl(*backend)) {
        backend->waitForPendingWorks();
      }
    }
  }

  /// Ends this rank's part in the job, and thereby the other ranks' parts.
  [[noreturn]] void give_up(const std::string& cause, const std::string& symptom) {
    break_off(cause, symptom);
    throw Error(reason_);
  }

 private:
  /// The training thread and the device's watchdog may both get here, and the first thread's reason stands.
  void break_off(const std::string& cause, const std::string& symptom) {
    const std::scoped_lock lock(mutex_);
    if (!intact()) {
      return;
    }
    const std::string unreachable =
        options_.first_serves_store ? "rank 0, which serves the ranks' store, died or froze" : "the launcher is gone";
    reason_ = concat(detector_.diagnose(cause).value_or(unreachable), " (rank ", options_.rank, " ", symptom,
                     " during ", detector_.activity(), ")");
    broken_ = true;  // before the abort lets the training thread go on with wrong values
    abort_device_work();
    if (options_.rank == 0 && options_.first_serves_store) {
      std::this_thread::sleep_for(std::chrono::seconds(1));  // for the others to read the diagnosis
    }
  }

  /// NCCL cannot be interrupted while it connects, so no exception can reach the caller, who would hang for good.
  [[noreturn]] void end_process() const {
    std::fputs(concat("etude: ", reason_, ". NCCL does not return, so this process ends.\n").c_str(), stderr);
    std::_Exit(1);
  }

  /// All at once, since aborting one group may wait for the kernels of another. An abort that fails is left at that.
  void abort_device_work() {
    std::vector<std::future<void>> aborts;
    aborts.reserve(backends_.size() + 1);
    for (const BackendPtr& backend : backends_) {
      aborts.push_back(std::async(std::launch::async, [&backend] { abort_nccl(*backend); }));
    }
    if (options_.hosts_group) {
      aborts.push_back(std::async(std::launch::async, [this] {
        for (const WorkPtr& work : device_watchdog_.queued()) {
          work->abort();
        }
      }));
    }
  }

  bool ended(c10d::Work& work, const std::string& cause) {
    try {
      return work.wait(std::chrono::milliseconds(250));
    } catch (const std::exception&) {
      if (work.isCompleted() && !work.isSuccess()) {
        give_up(cause, "lost a connection");
      }
      return false;
    }
  }

  WatchdogOptions options_;
  FailureDetector detector_;
  std::vector<BackendPtr> backends_;
  std::string activity_ = "its start";
  mutable std::mutex mutex_;
  std::atomic<bool> broken_ = false;
  std::string reason_;
  DeviceWatchdog device_watchdog_;  // last, so that its thread ends first
};

}  // namespace etude::detail
