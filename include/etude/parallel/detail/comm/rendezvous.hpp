// The first meeting of a job's ranks.
#pragma once

#include <chrono>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "etude/core/detail/stopwatch.hpp"
#include "etude/parallel/detail/comm/store.hpp"

namespace etude::detail {

/// Waits until all ranks are there, and gives them a prefix that is theirs alone. A launcher's store outlives a restart
/// with all its keys, so each rank asks with a new random word, and believes only the reply to that word.
class Rendezvous {
 public:
  Rendezvous(const StorePtr& store, int rank, int size, double timeout)
      : store_(under("etude", store)), rank_(rank), size_(size), timeout_(timeout) {}

  std::string meet() const {
    std::random_device random;
    const std::string word = concat(random(), "-", random());
    try {
      return "etude/" + (rank_ == 0 ? host(word) : attend(word));
    } catch (const c10::DistError& error) {
      throw Error(concat("rank ", rank_, " lost the ranks' store while it waited for the other ranks (",
                         message_of(error), "): see why rank 0, or the launcher, has ended"));
    }
  }

 private:
  std::string host(const std::string& meeting) const {
    std::set<int> missing;
    for (int rank = 1; rank < size_; ++rank) {
      missing.insert(rank);
    }
    while (!missing.empty() && wait_a_little()) {
      std::erase_if(missing, [&](int rank) {
        if (const auto word = peek(store_, concat("ask/", rank, "/", size_))) {
          put(store_, "reply/" + *word, meeting);
        }
        return store_->check({concat(meeting, "/here/", rank)});
      });
    }
    std::vector<std::string> names;
    names.reserve(missing.size());
    for (const int rank : missing) {
      names.push_back(concat("rank ", rank));
    }
    put(store_, meeting + "/missing", list_of(names));
    if (!missing.empty()) {
      wait_until_told(meeting, missing);
    }
    return outcome(meeting);
  }

  /// The store may end with this process, so the ranks that have come first read which ranks have not.
  void wait_until_told(const std::string& meeting, const std::set<int>& missing) const {
    const Stopwatch watch;
    for (int rank = 1; rank < size_; ++rank) {
      while (!missing.contains(rank) && !store_->check({concat(meeting, "/left/", rank)}) &&
             watch.seconds() < kSecondsToTell) {
        pause();
      }
    }
  }

  std::string attend(const std::string& word) const {
    put(store_, concat("ask/", rank_, "/", size_), word);
    const std::string meeting = await("reply/" + word);
    put(store_, concat(meeting, "/here/", rank_), "");
    try {
      return outcome(meeting);
    } catch (const Error&) {
      put(store_, concat(meeting, "/left/", rank_), "");
      throw;
    }
  }

  std::string outcome(const std::string& meeting) const {
    if (const std::string missing = await(meeting + "/missing"); !missing.empty()) {
      throw Error(concat(missing, " of ", size_, " did not join within ", timeout_, " s", kAdvice, kListenAdvice));
    }
    return meeting;
  }

  std::string await(const std::string& key) const {
    do {
      if (const auto value = peek(store_, key)) {
        return *value;
      }
    } while (wait_a_little());
    throw Error(concat("rank ", rank_, " did not meet all ", size_, " ranks within ", timeout_, " s", kAdvice));
  }

  void pause() const { std::this_thread::sleep_for(std::chrono::milliseconds(5 + (size_ / 4))); }

  bool wait_a_little() const {
    pause();
    return watch_.seconds() < timeout_;
  }

  static constexpr double kSecondsToTell = 10;
  static constexpr const char* kAdvice =
      ": check that each has started, with the same WORLD_SIZE and a RANK of its own";

  StorePtr store_;
  int rank_;
  int size_;
  double timeout_;
  Stopwatch watch_;
};

}  // namespace etude::detail
