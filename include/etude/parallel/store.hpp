// c10d's key-value store, through which ranks find each other.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <vector>

#include "etude/core/stopwatch.hpp"
#include "etude/parallel/sockets.hpp"

namespace etude::detail {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

inline std::chrono::milliseconds as_duration(double seconds) {
  return std::chrono::milliseconds(static_cast<std::int64_t>(seconds * 1000) + 1);
}

inline StorePtr under(const std::string& prefix, const StorePtr& store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

inline void put(const StorePtr& store, const std::string& key, const std::string& text) {
  store->set(key, std::vector<std::uint8_t>(text.begin(), text.end()));
}

/// Does not wait for the key to be set.
inline std::optional<std::string> peek(const StorePtr& store, const std::string& key) {
  if (!store->check({key})) {
    return std::nullopt;
  }
  const std::vector<std::uint8_t> bytes = store->get(key);
  return std::string(bytes.begin(), bytes.end());
}

/// A server whose address is loopback listens nowhere else. Port 0 asks for a free one.
inline c10::intrusive_ptr<c10d::TCPStore> open_store(const std::string& address, int port, bool serve, double timeout) {
  c10d::TCPStoreOptions options;
  options.isServer = serve;
  options.waitWorkers = false;
  options.timeout = as_duration(timeout);
  options.useLibUV = false;  // not every build has it
  if (serve && (address == "127.0.0.1" || address == "localhost")) {
    std::tie(options.masterListenFd, port) = listen_on_loopback(port);
  }
  options.port = static_cast<std::uint16_t>(port);
  try {
    return c10::make_intrusive<c10d::TCPStore>(address, options);
  } catch (const c10::Error& error) {
    throw Error(concat("cannot ", serve ? "serve" : "reach", " the ranks' store at ", address, ":", port, " (",
                       message_of(error), "): check that rank 0 has started, and MASTER_ADDR and MASTER_PORT"));
  }
}

/// Waits until all ranks are there, and gives them a prefix that is theirs alone. A launcher's store outlives a restart
/// with all its keys, so each rank asks with a new random word, and believes only the reply to that.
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
      throw Error(concat(missing, " of ", size_, " did not join within ", timeout_, " s", kAdvice));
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
