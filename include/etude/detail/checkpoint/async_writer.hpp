// The background half of a save: write, commit, prune, export.
#pragma once

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "etude/detail/checkpoint/export.hpp"
#include "etude/detail/checkpoint/retention.hpp"
#include "etude/detail/checkpoint/store.hpp"
#include "etude/detail/core/stopwatch.hpp"

namespace etude::detail {

/// Does one job at a time, on a thread of its own. Ranks that hold slices write those, and rank 0 does the rest.
/// A template for CheckpointManager's reason: a thread's function is an override too.
template <class = void>
class AsyncWriter {
 public:
  struct Job {
    /// What to save as the ranking's latest; nothing if that is on the disk already.
    std::optional<RunState> state{};
    Retention ranking{};
    bool average = false;
    /// Called on rank 0 when all is written.
    std::function<void()> then{};
  };

  AsyncWriter(const CheckpointOptions& options, int rank, StageProbe probe)
      : options_(options), rank_(rank), store_(options.dir), probe_(std::move(probe)) {}
  AsyncWriter(const AsyncWriter&) = delete;
  AsyncWriter& operator=(const AsyncWriter&) = delete;

  // When `fit` throws, the save in flight is still worth finishing.
  ~AsyncWriter() {
    if (job_.valid()) {
      job_.wait();
    }
  }

  /// Call before the end: from now on it waits only so long for the other ranks' files.
  void close_within(int seconds) { seconds_left_ = seconds; }

  /// Call only when idle.
  void start(Job job) {
    job_ = std::async(std::launch::async, [this, job = std::move(job)] { run(job); });
  }

  /// Waits this long at most for the job to end, and says whether it has. Throws if it failed.
  bool idle_within(std::chrono::milliseconds patience) {
    if (job_.valid() && job_.wait_for(patience) == std::future_status::ready) {
      job_.get();
    }
    return !job_.valid();
  }

  /// What has happened since the last call.
  std::vector<Notice> take_notices() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(notices_, {});
  }

 private:
  void run(const Job& job) {
    const std::string& name = job.ranking.entries.back().name;
    if (job.state && rank_ < job.state->writers) {
      save(name, *job.state);
    }
    if (rank_ > 0) {
      return;
    }
    const std::string whole = "; the checkpoint " + name + " is whole, and a restart goes on from it";
    persist("prune the checkpoints", whole, [&] { prune(job.ranking); });
    persist("export the weights", whole, [&] { export_all(job); });
    if (job.then) {
      job.then();
    }
  }

  /// An empty file that tells rank 0 not to wait for receipts.
  static constexpr const char* kGivenUp = "given-up";

  static std::filesystem::path receipt_of(const std::filesystem::path& partial, int rank) {
    return partial / concat("receipt.", rank, ".json");
  }

  void save(const std::string& name, const RunState& state) {
    const std::filesystem::path partial = store_.path_of(name, Store::kPartial);
    const std::string action = "save the checkpoint " + name;
    const std::string untouched = "; the earlier checkpoints are untouched";
    nlohmann::json files;
    try {
      persist(action, untouched, [&] { files = write_own(partial, state); });
    } catch (const Error&) {
      std::ofstream(partial / kGivenUp).close();
      throw;
    }
    if (rank_ > 0) {
      return;
    }
    for (int rank = 1; rank < state.writers; ++rank) {
      files.update(collect_receipt(receipt_of(partial, rank)));
    }
    persist(action, untouched, [&] {
      write_manifest(partial, state.values, files, probe_);
      probe_("commit");
      rename_path(partial, store_.path_of(name));
    });
    // Until the rename is on the disk, a power cut could undo it, so nothing may be pruned before.
    persist(action, untouched, [&] {
      probe_("committed");
      sync_folder(store_.root());
    });
  }

  nlohmann::json write_own(const std::filesystem::path& partial, const RunState& state) const {
    try {
      make_folder(partial);
      nlohmann::json files = write_parts(partial, state, rank_, probe_);
      if (rank_ > 0) {
        save_text(receipt_of(partial, rank_), files.dump());
      }
      return files;
    } catch (const Error&) {
      std::error_code ignored;
      for (const auto& [part, pieces] : state.parts) {
        std::filesystem::remove(partial / file_of(part, rank_),
                                ignored);  // on a full disk, this is the room for a retry
      }
      throw;
    }
  }

  /// Waits for another rank's files. If that rank fails, the loop hears of it, and closes this writer.
  nlohmann::json collect_receipt(const std::filesystem::path& path) const {
    Stopwatch since_closing;
    for (std::error_code code; !std::filesystem::exists(path, code);) {
      if (seconds_left_ < 0) {
        since_closing.lap();
      } else if (since_closing.seconds() > seconds_left_ ||
                 std::filesystem::exists(path.parent_path() / kGivenUp, code)) {
        throw Error("gave up waiting for " + path.string());
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    nlohmann::json files = nlohmann::json::parse(std::ifstream(path));
    remove_path(path);
    return files;
  }

  void prune(const Retention& ranking) const {
    for (const std::string& name : store_.names()) {
      if (!ranking.keeps(name)) {
        store_.retire(name, Store::kPruned);
        probe_("prune");
      }
    }
    store_.sweep();
  }

  void export_all(const Job& job) {
    probe_("export");
    const std::vector<UsedWeights> latest{UsedWeights(store_.path_of(job.ranking.entries.back().name))};
    export_weights(options_.dir / "model.pt", latest, options_.export_excludes);

    const std::vector<std::string> ranked = job.ranking.best(options_.criteria.front(), options_.keep_best);
    if (!ranked.empty() && ranked.front() != exported_best_) {
      if (const std::vector<UsedWeights> best = open_whole(ranked, 1); !best.empty()) {
        export_weights(options_.dir / "model.pt.best", best, options_.export_excludes);
      }
      exported_best_ = ranked.front();
    }
    if (job.average) {
      export_average(open_whole(ranked, options_.average_best));
    }
  }

  void export_average(const std::vector<UsedWeights>& sources) {
    if (sources.empty()) {
      tell(NoticeKind::warning, "no checkpoint has been ranked, so there is no average to export");
      return;
    }
    const std::string name = concat("model.pt.avg", sources.size());
    export_weights(options_.dir / name, sources, options_.export_excludes);
    // An average of fewer was made while there were no more, and is now out of date.
    for (std::size_t fewer = 1; fewer < sources.size(); ++fewer) {
      remove_path(options_.dir / concat("model.pt.avg", fewer));
    }
    if (std::ssize(sources) < options_.average_best) {
      tell(NoticeKind::info, concat("only ", sources.size(), " of the ", options_.average_best,
                                    " checkpoints to average are ranked: wrote ", name));
    }
  }

  /// The first `count` of the named checkpoints whose weights are undamaged.
  std::vector<UsedWeights> open_whole(const std::vector<std::string>& names, std::int64_t count) {
    std::vector<UsedWeights> sources;
    for (auto name = names.begin(); name != names.end() && std::ssize(sources) < count; ++name) {
      try {
        sources.emplace_back(store_.path_of(*name));
      } catch (const Damaged& damage) {
        tell(NoticeKind::warning, concat("left ", *name, " out of the exported weights: ", damage.what()));
      }
    }
    return sources;
  }

  template <class Action>
  void persist(const std::string& what, const std::string& comfort, const Action& action) {
    for (int retries = 0;; ++retries) {
      try {
        action();
        return;
      } catch (const Error& error) {
        if (retries == options_.write_retries) {
          throw Error(concat("could not ", what, " in ", retries + 1, " attempts: ", error.what(), comfort));
        }
        const double seconds = std::ldexp(options_.retry_seconds, retries);
        tell(NoticeKind::warning, concat("could not ", what, ": ", error.what(), "; trying again in ", seconds, " s"));
        std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
      }
    }
  }

  void tell(NoticeKind kind, std::string message) {
    const std::scoped_lock lock(mutex_);
    notices_.push_back({.kind = kind, .message = std::move(message)});
  }

  const CheckpointOptions& options_;
  int rank_;
  Store store_;
  StageProbe probe_;
  std::string exported_best_;
  std::atomic<int> seconds_left_ = -1;
  std::mutex mutex_;
  std::vector<Notice> notices_;
  std::future<void> job_;
};

}  // namespace etude::detail
