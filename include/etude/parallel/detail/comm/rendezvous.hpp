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
    return "etude/" + (rank_ == 0 ? host(word) : attend(word));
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
    return outcome(meeting);
  }

  std::string attend(const std::string& word) const {
    put(store_, concat("ask/", rank_, "/", size_), word);
    const std::string meeting = await("reply/" + word);
    put(store_, concat(meeting, "/here/", rank_), "");
    return outcome(meeting);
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

  bool wait_a_little() const {
    std::this_thread::sleep_for(std::chrono::milliseconds(5 + (size_ / 4)));
    return watch_.seconds() < timeout_;
  }

  static constexpr const char* kAdvice =
      ": check that each has started, with the same WORLD_SIZE and a RANK of its own";

  StorePtr store_;
  int rank_;
  int size_;
  double timeout_;
  Stopwatch watch_;
};

}  // namespace etude::detail
