// Finds out which rank is to blame when a collective fails or does not end.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "etude/core/detail/stopwatch.hpp"
#include "etude/parallel/detail/comm/store.hpp"

namespace etude::detail {

/// Each rank has a thread that watches the store for a roll call, and answers. A rank that does not answer has died or
/// frozen; a rank that answers while it is not waiting for the others has stalled. Only that thread reads the store,
/// since the store may itself be in a frozen process.
class FailureDetector {
 public:
  /// `board`, if given, is a second connection, on which this rank posts each new activity at once.
  FailureDetector(StorePtr store, StorePtr board, int rank, int size)
      : shared_(std::make_shared<Shared>()), board_(std::move(board)) {
    shared_->store = std::move(store);
    shared_->rank = rank;
    shared_->size = size;
    std::thread([shared = shared_] { shared->run(); }).detach();  // the thread may be stuck in the store for good
  }
  FailureDetector(const FailureDetector&) = delete;
  FailureDetector& operator=(const FailureDetector&) = delete;
  ~FailureDetector() {
    change([](Shared& shared) { shared.closed = true; });
  }

  void set_listening(bool on) {
    change([&](Shared& shared) { shared.listening = on; });
  }

  void set_waiting(bool on) {
    const std::scoped_lock lock(shared_->mutex);
    shared_->waiting = on;
  }

  /// As `set_waiting`, for collectives on the device, which the rank may be waiting for anywhere.
  void set_device_waiting(bool on) {
    const std::scoped_lock lock(shared_->mutex);
    shared_->device_waiting = on;
  }

  std::string activity() const {
    const std::scoped_lock lock(shared_->mutex);
    return shared_->activity;
  }

  void set_activity(const std::string& activity) {
    {
      const std::scoped_lock lock(shared_->mutex);
      shared_->activity = activity;
    }
    try {
      if (board_) {
        put(board_, concat("activity/", shared_->rank), activity);
      }
    } catch (const std::exception&) {
      board_.reset();  // the collectives will tell whether the job goes on
    }
  }

  /// The result of a roll call that any rank has started.
  std::optional<std::string> diagnosis() const {
    const std::scoped_lock lock(shared_->mutex);
    return shared_->diagnosis;
  }

  /// Asks which ranks are alive, or announces a `cause` that is known. It gives nothing if the store does not answer.
  std::optional<std::string> diagnose(const std::string& cause) {
    change([&](Shared& shared) { shared.cause = cause; });
    std::unique_lock lock(shared_->mutex);
    shared_->changed.wait_for(lock, as_duration(kSecondsToAnswer + 2),
                              [&] { return shared_->diagnosis || shared_->lost; });
    return shared_->diagnosis;
  }

 private:
  static constexpr double kSecondsToAnswer = 2;

  struct Shared {
    void run() {
      std::optional<std::string> outcome;
      try {
        while (!outcome && wake()) {
          outcome = look();
        }
      } catch (const std::exception&) {
        outcome.reset();
      }
      const std::scoped_lock lock(mutex);
      diagnosis = outcome;
      lost = !outcome;
      changed.notify_all();
    }

    bool wake() {
      std::unique_lock lock(mutex);
      do {
        changed.wait_for(lock, std::chrono::milliseconds(listening ? 250 : 60000));
      } while (!closed && !cause && !listening);
      return !closed;
    }

    std::optional<std::string> look() {
      std::unique_lock lock(mutex);
      const std::optional<std::string> own = cause;
      const std::string answer = waiting || device_waiting ? "" : activity;
      lock.unlock();
      if (own) {
        put(store, "call", "");
      } else if (!store->check({"call"})) {
        return std::nullopt;
      }
      put(store, concat("answer/", rank), answer);
      if (own && !own->empty()) {
        return agree_on(*own);
      }
      for (const Stopwatch watch; watch.seconds() < kSecondsToAnswer; std::this_thread::sleep_for(as_duration(0.05))) {
        if (auto known = peek(store, "diagnosis")) {
          return known;
        }
      }
      return agree_on(blame());
    }

    /// The first diagnosis stands, so that all ranks say the same.
    std::string agree_on(const std::string& text) const {
      const std::vector<std::uint8_t> first = store->compareSet("diagnosis", std::vector<std::uint8_t>(),
                                                                std::vector<std::uint8_t>(text.begin(), text.end()));
      return {first.begin(), first.end()};
    }

    std::string blame() const {
      std::vector<std::string> silent;
      std::vector<std::string> stalled;
      for (int other = 0; other < size; ++other) {
        if (const auto answer = peek(store, concat("answer/", other)); !answer) {
          const auto last = peek(store, concat("activity/", other));
          silent.push_back(concat("rank ", other, " died or froze", last ? " during " + *last : ""));
        } else if (!answer->empty()) {
          stalled.push_back(concat("rank ", other, " stalled during ", *answer));
        }
      }
      if (silent.empty() && stalled.empty()) {
        return "every rank is alive and waiting, so the network between them has failed";
      }
      return list_of(silent.empty() ? stalled : silent, 4);
    }

    StorePtr store;
    int rank = 0;
    int size = 1;
    std::mutex mutex;
    std::condition_variable changed;
    bool listening = false;
    bool waiting = false;
    bool device_waiting = false;
    bool closed = false;
    bool lost = false;
    std::string activity = "its start";
    std::optional<std::string> cause;
    std::optional<std::string> diagnosis;
  };

  template <class Change>
  void change(const Change& apply) {
    const std::scoped_lock lock(shared_->mutex);
    apply(*shared_);
    shared_->changed.notify_all();
  }

  std::shared_ptr<Shared> shared_;
  StorePtr board_;
};

}  // namespace etude::detail
