// Makes items 0, 1, 2, ... on worker threads, and hands them over in that order.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

namespace etude::detail {

/// With no workers, `next` makes each item itself. An item's exception is thrown when its turn comes.
template <class Item>
class OrderedPool {
 public:
  OrderedPool(std::size_t count, std::function<Item(std::size_t)> make, std::size_t workers, std::size_t ahead)
      : count_(count), make_(std::move(make)), ahead_(ahead) {
    try {
      for (std::size_t i = 0; i < workers; ++i) {
        workers_.emplace_back([this] { work(); });
      }
    } catch (...) {
      close();
      throw;
    }
  }
  OrderedPool(const OrderedPool&) = delete;
  OrderedPool& operator=(const OrderedPool&) = delete;
  ~OrderedPool() { close(); }

  /// How many items have been handed over.
  std::size_t taken() const { return taken_; }

  /// The next item, or nothing after the last.
  std::optional<Item> next() {
    if (taken_ == count_) {
      return std::nullopt;
    }
    if (workers_.empty()) {
      return make_(taken_++);
    }
    std::unique_lock lock(mutex_);
    made_one_.wait(lock, [&] { return made_.contains(taken_); });
    Made made = std::move(made_.extract(taken_++).mapped());
    lock.unlock();
    has_room_.notify_one();
    if (made.failure) {
      std::rethrow_exception(made.failure);
    }
    return std::move(made.item);
  }

 private:
  struct Made {
    std::optional<Item> item;
    std::exception_ptr failure;
  };

  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      has_room_.wait(lock, [&] { return closed_ || started_ == count_ || started_ < taken_ + ahead_; });
      if (closed_ || started_ == count_) {
        return;
      }
      const std::size_t index = started_++;
      lock.unlock();
      Made made;
      try {
        made.item.emplace(make_(index));
      } catch (...) {
        made.failure = std::current_exception();
      }
      lock.lock();
      made_.emplace(index, std::move(made));
      made_one_.notify_one();
    }
  }

  void close() {
    {
      const std::scoped_lock lock(mutex_);
      closed_ = true;
    }
    has_room_.notify_all();
    for (std::thread& worker : workers_) {
      worker.join();
    }
  }

  std::size_t count_;
  std::function<Item(std::size_t)> make_;
  std::size_t ahead_;
  std::mutex mutex_;
  std::condition_variable made_one_;
  std::condition_variable has_room_;
  std::map<std::size_t, Made> made_;
  std::size_t started_ = 0;
  std::size_t taken_ = 0;
  bool closed_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace etude::detail
