// Runs jobs on worker threads, and hands their results over in the order in which the jobs were submitted.
#pragma once

#include <ATen/Parallel.h>

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace etude::detail {

/// One thread submits and takes. A job's exception is thrown when its result is taken. With no workers, a job runs at
/// that time too. The destructor waits for the running jobs, and drops the others.
template <class Result>
class OrderedPool {
 public:
  using Consumer = std::function<void(Result)>;

  explicit OrderedPool(std::size_t workers) : max_workers_(workers) {}
  ~OrderedPool() {
    {
      const std::scoped_lock lock(mutex_);
      closed_ = true;
    }
    has_work_.notify_all();
    for (std::thread& worker : workers_) {
      worker.join();
    }
  }

  /// The number of results that have not been taken.
  std::size_t pending() const { return results_.size(); }
  std::size_t taken() const { return taken_; }

  void submit(std::function<Result()> job) {
    if (max_workers_ == 0) {
      results_.push_back(std::async(std::launch::deferred, std::move(job)));
      return;
    }
    if (workers_.size() < max_workers_) {
      workers_.emplace_back([this] { work(); });
    }
    const std::scoped_lock lock(mutex_);
    results_.push_back(queue_.emplace_back(std::move(job)).get_future());
    has_work_.notify_one();
  }

  /// Waits for the oldest result.
  Result take() {
    std::future<Result> oldest = std::move(results_.front());
    results_.pop_front();
    ++taken_;
    return oldest.get();
  }

  /// Submits a job, and consumes results until no more are pending than there are workers.
  void submit(std::function<Result()> job, const Consumer& consume) {
    submit(std::move(job));
    drain(consume, max_workers_);
  }

  void drain(const Consumer& consume, std::size_t keep = 0) {
    while (pending() > keep) {
      consume(take());
    }
  }

 private:
  void work() {
    // LibTorch gives a new thread its count only at the first parallel loop. Until then MKL would use all cores, and
    // round a product or a transform in another way.
    at::init_num_threads();
    while (true) {
      std::unique_lock lock(mutex_);
      has_work_.wait(lock, [&] { return closed_ || !queue_.empty(); });
      if (closed_) {
        return;
      }
      std::packaged_task<Result()> job = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      job();
    }
  }

  std::size_t max_workers_;
  std::deque<std::future<Result>> results_;
  std::size_t taken_ = 0;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::packaged_task<Result()>> queue_;
  bool closed_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace etude::detail
