// Runs jobs on threads as they are submitted, and takes their results in that order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <utility>

namespace etude::detail {

/// `take` runs on the submitting thread, and a job's exception is thrown there. Destroying this waits for the jobs.
template <class Result>
class OrderedJobs {
 public:
  OrderedJobs(std::int64_t workers, std::function<void(Result)> take) : workers_(workers), take_(std::move(take)) {}

  /// Waits for the oldest job first, if `workers` are running. With no workers, the job runs here.
  void submit(std::function<Result()> job) {
    if (workers_ == 0) {
      take_(job());
      return;
    }
    if (std::ssize(running_) >= workers_) {
      take_oldest();
    }
    running_.push_back(std::async(std::launch::async, std::move(job)));
  }

  void finish() {
    while (!running_.empty()) {
      take_oldest();
    }
  }

 private:
  void take_oldest() {
    std::future<Result> oldest = std::move(running_.front());
    running_.pop_front();
    take_(oldest.get());
  }

  std::int64_t workers_;
  std::function<void(Result)> take_;
  std::deque<std::future<Result>> running_;
};

}  // namespace etude::detail
