// Waits for collectives, and turns one that fails or does not end into an error that names a rank.
#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>
#include <vector>

#include "etude/cuda/nccl.hpp"
#include "etude/parallel/roll_call.hpp"

namespace etude::detail {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

struct WatchOptions {
  StorePtr store{};
  StorePtr board{};
  int rank = 0;
  int size = 1;
  double timeout = 600;
  bool first_serves_store = false;
};

/// The collectives that this rank has issued, and the bytes that it has put into them.
struct Traffic {
  std::int64_t collectives = 0;
  std::int64_t bytes = 0;
};

class Watch {
 public:
  explicit Watch(const WatchOptions& options)
      : options_(options), roll_(options.store, options.board, options.rank, options.size) {}
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  // A backend's destructor would wait for the collectives that can no longer end.
  ~Watch() {
    if (!intact()) {
      std::ranges::for_each(backends_, [](BackendPtr& backend) { backend.release(); });
    }
  }

  double timeout() const { return options_.timeout; }
  bool intact() const { return broken_.empty(); }
  const std::string& activity() const { return activity_; }
  RollCall& roll() { return roll_; }

  BackendPtr adopt(BackendPtr backend) { return backends_.emplace_back(std::move(backend)); }

  void doing(const std::string& activity) {
    if (activity != activity_ && intact()) {
      roll_.set_activity(activity_ = activity);
    }
  }

  void require_intact() const {
    if (!intact()) {
      throw Error(broken_);
    }
  }

  /// Waits for a collective on the CPU. After `seconds`, it gives up for `cause`, or else asks who is to blame.
  void await(c10d::Work& work, double seconds, const std::string& cause = "") {
    const Stopwatch watch;
    roll_.set_waiting(true);
    while (!ended(work, cause)) {
      if (roll_.verdict() || watch.seconds() > seconds) {
        give_up(cause, concat("waited ", std::llround(watch.seconds()), " s"));
      }
    }
    roll_.set_waiting(false);
  }

  /// Ends this rank's part in the job, and with it the others'.
  [[noreturn]] void give_up(const std::string& cause, const std::string& symptom) {
    require_intact();
    const std::string unreachable =
        options_.first_serves_store ? "rank 0, which serves the ranks' store, died or froze" : "the launcher is gone";
    broken_ = concat(roll_.call(cause).value_or(unreachable), " (rank ", options_.rank, " ", symptom, " during ",
                     activity_, ")");
    for (const BackendPtr& backend : backends_) {
      abort_nccl(*backend);
    }
    if (options_.rank == 0 && options_.first_serves_store) {
      std::this_thread::sleep_for(std::chrono::seconds(1));  // for the others to read the verdict
    }
    throw Error(broken_);
  }

 private:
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

  WatchOptions options_;
  RollCall roll_;
  std::vector<BackendPtr> backends_;
  std::string activity_ = "its start";
  std::string broken_;
};

}  // namespace etude::detail
