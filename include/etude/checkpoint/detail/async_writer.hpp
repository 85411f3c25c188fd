// The background half of a save: write, commit, prune, export.
#pragma once

#include <chrono>
#include <cmath>
#include <condition_variable>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "etude/checkpoint/detail/exporter.hpp"
#include "etude/checkpoint/detail/lock.hpp"
#include "etude/core/detail/stopwatch.hpp"

namespace etude::detail {

/// Does one job at a time, on a thread of its own. Each rank that holds slices writes its slices, and rank 0 does the
/// rest. A template for CheckpointManager's reason: a thread's function is an override too.
template <class = void>
class AsyncWriter {
 public:
  struct Job {
    /// The state to save as the history's latest checkpoint; nothing if that checkpoint is on the disk already.
    std::optional<RunState> state{};
    RunHistory history{};
    bool average = false;
    /// Called on rank 0 when all is written.
    std::function<void()> then{};
    /// Whether the state is the pretrained weights. They wait in a partial folder for the first checkpoint, so that a
    /// run which dies before that leaves no export.
    bool initial = false;
    /// The manifest's entries for this rank's files that are in the partial folder already.
    nlohmann::json placed = nlohmann::json::object();
  };

  /// Rank 0 holds the lock by the time of the first job.
  AsyncWriter(const CheckpointOptions& options, int rank, const std::optional<FolderLock>& lock, NoticeQueue& notices,
              StageProbe probe)
      : options_(options),
        rank_(rank),
        lock_(lock),
        notices_(notices),
        store_(options.dir),
        exporter_(options, notices),
        probe_(std::move(probe)) {}
  AsyncWriter(const AsyncWriter&) = delete;
  AsyncWriter& operator=(const AsyncWriter&) = delete;

  // When `fit` throws, the save in flight is still worth finishing.
  ~AsyncWriter() {
    if (job_.valid()) {
      job_.wait();
    }
  }

  /// Call only when idle.
  void start(Job job) {
    own_files_ = nlohmann::json::object();
    placed_ = job.placed;
    other_files_.reset();
    job_ = std::async(std::launch::async, [this, job = std::move(job)] { run(job); });
  }

  /// Waits this long at most for the job to end, and says whether it has. Throws if it failed.
  bool idle_within(std::chrono::milliseconds patience) {
    if (job_.valid() && job_.wait_for(patience) == std::future_status::ready) {
      job_.get();
    }
    return !job_.valid();
  }

  /// The manifest's entries for the files that this rank has written in the last job. Call only when idle.
  const nlohmann::json& own_files() const { return own_files_; }

  /// Call only when idle.
  const Exporter& exporter() const { return exporter_; }

  /// Tells rank 0 which files the other ranks have written, so that rank 0 can commit.
  void hand_over(nlohmann::json files) {
    const std::scoped_lock lock(mutex_);
    other_files_ = std::move(files);
    changed_.notify_all();
  }

  /// Call before the end. Nothing will be handed over now, so rank 0 looks this long for the other ranks' receipts.
  void close_within(int seconds) {
    const std::scoped_lock lock(mutex_);
    seconds_left_ = seconds;
    changed_.notify_all();
  }

 private:
  /// An empty file that tells rank 0 not to wait for receipts.
  static constexpr const char* kGivenUp = "given-up";

  static std::filesystem::path receipt_of(const std::filesystem::path& partial, int rank) {
    return partial / concat("receipt.", rank, ".json");
  }

  void require_own_folder() const {
    if (lock_) {
      lock_->require_own_folder();
    }
  }

  void run(const Job& job) {
    const std::string name = job.initial ? Store::name_of(0, 0) : job.history.ranking.entries.back().name;
    const std::filesystem::path partial = store_.partial_of(name, job.history.lineage.writer);
    if (!initial_folder_.empty()) {
      persist("export the pretrained weights", "",
              [&] { exporter_.export_initial(initial_folder_, job.history.initial); });
      initial_folder_.clear();
    }
    if (job.state && rank_ < job.state->writers) {
      save(name, partial, *job.state, /*commits=*/!job.initial);
    }
    if (rank_ > 0) {
      return;
    }
    if (job.initial) {
      initial_folder_ = partial;
      return;
    }
    const std::string whole = "; the checkpoint " + name + " is whole, and a restart goes on from it";
    persist("prune the checkpoints", whole, [&] { prune(job.history); });
    persist("export the weights", whole, [&] {
      probe_("export");
      require_own_folder();
      exporter_.export_all(job.history, job.average);
    });
    if (job.then) {
      job.then();
    }
  }

  void save(const std::string& name, const std::filesystem::path& partial, const RunState& state, bool commits) {
    const std::string action = commits ? "save the checkpoint " + name : "save the pretrained weights";
    const std::string untouched = "; the earlier checkpoints are untouched";
    try {
      persist(action, untouched, [&] { write_own(partial, state); });
    } catch (const Error&) {
      std::ofstream(partial / kGivenUp).close();
      throw;
    }
    if (rank_ > 0) {
      return;
    }
    const nlohmann::json others = state.writers > 1 ? await_others(partial, state.writers) : nlohmann::json::object();
    persist(action, untouched, [&] {
      if (missing_file(partial, own_files_)) {
        write_own(partial, state);
      }
      for (int rank = 1; rank < state.writers; ++rank) {
        remove_path(receipt_of(partial, rank));
      }
      nlohmann::json files = own_files_;
      files.update(others);
      files = write_manifest(partial, state.values, std::move(files), probe_);
      probe_("commit");
      require_own_folder();
      require_files(partial, files);
      if (commits) {
        rename_path(partial, store_.path_of(name));
      }
    });
    // Until the rename is on the disk, a power cut could undo it, so nothing may be pruned before.
    persist(action, untouched, [&] {
      probe_("committed");
      sync_folder(store_.root());
    });
  }

  /// The first of the listed files that is not there with its size.
  static std::optional<std::string> missing_file(const std::filesystem::path& folder, const nlohmann::json& files) {
    for (const auto& item : files.items()) {
      if (std::error_code code; std::filesystem::file_size(folder / item.key(), code) != item.value().at("bytes")) {
        return folder / item.key();
      }
    }
    return std::nullopt;
  }

  static void require_files(const std::filesystem::path& folder, const nlohmann::json& files) {
    if (const std::optional<std::string> file = missing_file(folder, files)) {
      throw Error(*file + " was removed or cut short while it was being saved: keep cleaning jobs out of this folder");
    }
  }

  void write_own(const std::filesystem::path& partial, const RunState& state) {
    try {
      make_folder(partial);
      own_files_ = write_parts(partial, state, rank_, probe_);
      own_files_.update(placed_);
      if (rank_ > 0) {
        save_text(receipt_of(partial, rank_), own_files_.dump());
      }
      require_files(partial, own_files_);
    } catch (const Error&) {
      for (const auto& [part, pieces] : state.parts) {
        remove_tree(partial / file_of(part, rank_));  // on a full disk, this is the room for a retry
      }
      throw;
    }
  }

  /// The ranks say through a collective what they have written, since a network file system may go on denying for a
  /// minute that a file exists once it has been looked for. Receipts serve only after the run has failed.
  nlohmann::json await_others(const std::filesystem::path& partial, int writers) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return other_files_ || seconds_left_; });
    if (other_files_) {
      return *other_files_;
    }
    const Stopwatch watch;
    nlohmann::json files = nlohmann::json::object();
    for (int rank = 1; rank < writers; ++rank) {
      for (std::error_code code; !std::filesystem::exists(receipt_of(partial, rank), code);) {
        if (watch.seconds() > seconds_left_ || std::filesystem::exists(partial / kGivenUp, code) ||
            !std::filesystem::exists(partial, code)) {
          throw Error(concat("gave up waiting for the files of rank ", rank));
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      }
      files.update(nlohmann::json::parse(std::ifstream(receipt_of(partial, rank))));
    }
    return files;
  }

  /// Only the run's own ancestors are pruned. Anything else that has appeared in the folder is left alone.
  void prune(const RunHistory& history) const {
    for (const std::string& name : store_.names()) {
      const std::optional<RunHistory> other =
          history.ranking.keeps(name) ? std::nullopt : history_in(store_.path_of(name));
      if (other && history.lineage.descends_from(other->lineage)) {
        store_.retire(name, history.spared.contains(name) ? Store::kSetAside : Store::kPruned);
        probe_("prune");
      }
    }
    require_own_folder();
    store_.sweep();
  }

  template <class Action>
  void persist(const std::string& what, const std::string& comfort, const Action& action) {
    for (int retries = 0;; ++retries) {
      require_own_folder();
      try {
        action();
        return;
      } catch (const Error& error) {
        require_own_folder();  // a lost folder is the cause to report
        if (retries == options_.write_retries) {
          throw Error(concat("could not ", what, " in ", retries + 1, " attempts: ", error.what(), comfort));
        }
        const double seconds = std::ldexp(options_.retry_seconds, retries);
        notices_.warn(concat("could not ", what, ": ", error.what(), "; trying again in ", seconds, " s"));
        std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
      }
    }
  }

  const CheckpointOptions& options_;
  int rank_;
  const std::optional<FolderLock>& lock_;
  NoticeQueue& notices_;
  Store store_;
  Exporter exporter_;
  StageProbe probe_;
  std::filesystem::path initial_folder_;
  nlohmann::json own_files_ = nlohmann::json::object();
  nlohmann::json placed_ = nlohmann::json::object();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<nlohmann::json> other_files_;
  std::optional<int> seconds_left_;
  std::future<void> job_;
};

}  // namespace etude::detail
