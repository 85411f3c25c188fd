// The foreground half of a save: hands a copy of the state to the writer, and keeps the ranks' writers in step.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/checkpoint/detail/async_writer.hpp"
#include "etude/checkpoint/detail/frozen_file.hpp"
#include "etude/checkpoint/detail/host_copy.hpp"
#include "etude/checkpoint/detail/shared_folder.hpp"
#include "etude/policy/detail/rank_checks.hpp"

namespace etude::detail {

/// Start a job only after `wait`: there is one copy of the state, and a writer sweeps partial folders away.
/// A template for CheckpointManager's reason.
template <class = void>
class Saver {
 public:
  /// `on_saved` is called on rank 0, from the writer's thread, after each checkpoint and its exports.
  Saver(const CheckpointOptions& options, const Communicator& communicator, const std::optional<FolderLock>& lock,
        NoticeRelay& notices, const StageProbe& probe, std::function<void()> on_saved)
      : communicator_(communicator),
        notices_(notices),
        store_(options.dir),
        on_saved_(std::move(on_saved)),
        copy_(communicator.world().device()),
        frozen_(communicator.rank(), probe),
        writer_(options, communicator.rank(), lock, notices.queue(), probe) {}
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;

  // A rank that has died will never hand its files in.
  ~Saver() {
    const CommBackend* backend = backend_of(communicator_.world());
    writer_.close_within(backend != nullptr && backend->intact() ? 60 : 1);
  }

  /// Starts to save the history's latest checkpoint. `on_disk` is the ranking before that checkpoint was entered.
  void save(RunState state, const NamedTensors& parameters, const RunHistory& history, const Retention& on_disk,
            bool average) {
    nlohmann::json placed =
        frozen_.place(state, parameters, folders_for(history.ranking.entries.back().name, history, on_disk));
    state = copy_.take(std::move(state));
    require_intact(communicator_.world());
    state.values["checkpoints"] = history.to_json();
    awaits_shards_ = state.writers > 1;
    writer_.start({.state = std::move(state),
                   .history = history,
                   .average = average,
                   .then = on_saved_,
                   .placed = std::move(placed)});
  }

  /// Starts to save the state's model as the pretrained weights.
  void save_initial(RunState state, const NamedTensors& parameters, const RunHistory& history) {
    std::erase_if(state.parts, [](const auto& part) { return part.first != "model"; });
    awaits_shards_ = state.writers > 1;
    nlohmann::json placed = frozen_.place(state, parameters, folders_for(Store::name_of(0, 0), history, {}));
    writer_.start(
        {.state = copy_.take(std::move(state)), .history = history, .initial = true, .placed = std::move(placed)});
  }

  /// Starts to prune and to export, for a history whose latest checkpoint is on the disk already.
  void export_again(const RunHistory& history, bool average) {
    writer_.start({.history = history, .average = average});
  }

  /// Throws if this rank's job has failed.
  void poll() { writer_idle(std::chrono::milliseconds(0)); }

  /// Collective. Lets rank 0 commit, if all ranks have written their shards by now.
  void commit_if_written() {
    if (awaits_shards_) {
      all_gather_shards(std::chrono::milliseconds(0));
    }
  }

  /// Collective. Returns once all ranks' writers are idle.
  void wait() {
    while (awaits_shards_) {
      all_gather_shards(std::chrono::milliseconds(100));
    }
    wait_for_all(communicator_, [this](auto patience) { return writer_idle(patience); });
  }

  /// Call only when idle.
  const Exporter& exporter() const { return writer_.exporter(); }

 private:
  FrozenFile::Folders folders_for(const std::string& name, const RunHistory& history, const Retention& on_disk) const {
    FrozenFile::Folders folders{.partial = store_.partial_of(name, history.lineage.writer),
                                .earlier = {store_.partial_of(Store::name_of(0, 0), history.lineage.writer)}};
    for (const Retention::Entry& entry : on_disk.entries) {
      folders.earlier.insert(folders.earlier.begin(), store_.path_of(entry.name));
    }
    if (const std::vector<Retention::Entry>& kept = history.ranking.entries; kept.size() > 1) {
      folders.fallback = store_.path_of(kept[kept.size() - 2].name);
    }
    return folders;
  }

  bool writer_idle(std::chrono::milliseconds patience) {
    const bool idle = writer_.idle_within(patience);
    notices_.pass_on_queued();
    return idle;
  }

  /// Collective. Once all ranks have written their shards, rank 0's writer is told so, and commits.
  void all_gather_shards(std::chrono::milliseconds patience) {
    const bool written = communicator_.rank() == 0 || writer_idle(patience);
    if (!communicator_.all_reduce_and(written, Topic::checkpoint)) {
      return;
    }
    nlohmann::json files = nlohmann::json::object();
    for (const nlohmann::json& theirs :
         communicator_.all_gather_object(communicator_.rank() > 0 ? writer_.own_files() : files, Topic::checkpoint)) {
      files.update(theirs);
    }
    writer_.hand_over(std::move(files));
    awaits_shards_ = false;
  }

  const Communicator& communicator_;
  NoticeRelay& notices_;
  Store store_;
  std::function<void()> on_saved_;
  bool awaits_shards_ = false;
  HostCopy copy_;
  FrozenFile frozen_;
  AsyncWriter<> writer_;  // after the copy, which its thread reads, so that the thread ends first
};

}  // namespace etude::detail
