// How far a long piece of work has come.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace etude {

/// The state of a wait, such as the indexing of a corpus.
struct TaskProgress {
  /// What is being done, as in "indexing train.jsonl".
  std::string task{};
  /// How many `unit`s are done.
  std::int64_t done = 0;
  /// What `done` counts, in the plural.
  std::string unit = "utterances";
  /// The part that is done, from 0 to 1, where that is known.
  std::optional<double> share{};
  /// True in a task's last call, which is also made if it fails. An exception from that call is dropped.
  bool finished = false;
};

/// Is called often during a wait, on the thread that started the work. A ProgressBar is one.
using ProgressCallback = std::function<void(const TaskProgress&)>;

/// Reports one task to a callback, which may be empty, and reports its end when it is destroyed.
class ProgressTask {
 public:
  /// `unit` is what `update` counts.
  ProgressTask(ProgressCallback callback, std::string task, std::string unit = "utterances")
      : callback_(std::move(callback)), state_{.task = std::move(task), .unit = std::move(unit)} {}
  ProgressTask(const ProgressTask&) = delete;
  ProgressTask& operator=(const ProgressTask&) = delete;

  ~ProgressTask() {
    state_.finished = true;
    try {
      update(state_.done, state_.share);
    } catch (...) {  // NOLINT(bugprone-empty-catch): a destructor cannot throw, and the task is over
    }
  }

  /// Reports the number of units that are done, and their share of the whole.
  void update(std::int64_t done, std::optional<double> share = std::nullopt) {
    state_.done = done;
    state_.share = share;
    if (callback_) {
      callback_(state_);
    }
  }

  /// Says that `count` more of `total` are done.
  void advance(std::int64_t count, std::int64_t total) {
    const std::int64_t done = state_.done + count;
    update(done, total > 0 ? std::optional(static_cast<double>(done) / static_cast<double>(total)) : std::nullopt);
  }

 private:
  ProgressCallback callback_;
  TaskProgress state_;
};

}  // namespace etude
