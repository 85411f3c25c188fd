// The foreground half of checkpointing: resumes a run, and decides when it saves.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>

#include "etude/detail/checkpoint/async_writer.hpp"
#include "etude/detail/checkpoint/host_copy.hpp"
#include "etude/detail/checkpoint/lock.hpp"
#include "etude/detail/checkpoint/mirror.hpp"
#include "etude/detail/checkpoint/recovery.hpp"
#include "etude/detail/core/signals.hpp"
#include "etude/detail/core/stopwatch.hpp"
#include "etude/detail/policy/rank_checks.hpp"

namespace etude::detail {

/// A template only so that a program that never saves does not compile it: g++ optimises every override that it can
/// see.
template <class = void>
class CheckpointManager final : public Checkpointer {
 public:
  CheckpointManager(Run& run, StateAccess state, CheckpointOptions options, const StageProbe& probe)
      : run_(run),
        communicator_(run.world()),
        state_(std::move(state)),
        options_(std::move(options)),
        copy_(run.world().device()),
        writer_(options_, run.world().rank(), probe) {
    require_matches("export_excludes", options_.export_excludes, names_of(run.module().state_dict()));
    if (options_.average_best > 0 && !run.validates()) {
      throw InputError("averaging the best checkpoints needs validation data: pass some to fit, or average none");
    }
    if (options_.handle_signals) {
      signals_.emplace();
    }
    require_same_on_all_ranks(communicator_,
                              {{"the checkpoint policy's options",
                                concat(options_.save_interval, " ", options_.keep_best, " ", options_.keep_latest, " ",
                                       json_of(options_.criteria).dump(), " ", options_.mirror.remote)}});
    resume();
    seen_validations_ = run.validations();
  }

  CheckpointManager(const CheckpointManager&) = delete;
  CheckpointManager& operator=(const CheckpointManager&) = delete;

  // A rank that has died will never hand its files in.
  ~CheckpointManager() override {
    const CommBackend* backend = backend_of(run_.world());
    writer_.close_within(backend != nullptr && backend->intact() ? 60 : 1);
  }

  void poll() override {
    writer_idle(std::chrono::milliseconds(0));
    if (options_.save_minutes > 0 && since_save_.seconds() >= 60 * options_.save_minutes) {
      run_.request_save();
    }
    if (signals_ && SignalWatch::signal() != 0) {
      run_.request_preemption();
    }
  }

  void save_if_due(SavePoint point, bool requested) override {
    const Metrics scores = fresh_scores();
    const bool at_interval = point == SavePoint::update && run_.every(options_.save_interval);
    const bool due = requested || at_interval || point == SavePoint::epoch || point == SavePoint::end ||
                     (!scores.empty() && ranking_.would_rank(scores, options_));
    if (due && position() != saved_position_) {
      save(scores, wants_average(point));
    } else if (point == SavePoint::end) {
      // The run may have died between its last commit and the exports.
      wait_for_writer();
      writer_.start({.ranking = ranking_, .average = wants_average(point)});
    }
    if (point == SavePoint::end) {
      wait_for_writer();
    }
  }

  void close() override {
    if (options_.mirror.remote.empty()) {
      return;
    }
    wake_mirror();
    const Stopwatch watch;
    bool current = true;
    wait_for_all([&](auto patience) {
      current = !mirror_ || mirror_->current_within(patience);
      return current || watch.seconds() > options_.mirror.wait_seconds;
    });
    pass_on_notices();
    if (!current) {
      warn(concat("the mirror at ", options_.mirror.remote, " lacks the end of the run: run it again to upload that"));
    }
  }

 private:
  using Position = std::array<std::int64_t, 5>;

  Position position() const {
    const std::int64_t updates = run_.updates();
    const Progress& now = run_.progress();
    return {updates, now.skipped_updates, now.epochs, now.batches, run_.validations()};
  }

  void warn(const std::string& message) { run_.tell({.kind = NoticeKind::warning, .message = message}); }

  /// Rank 0 looks after the folder, and tells the others what it has found.
  void resume() {
    const Store store(options_.dir);
    std::optional<Recovery> recovery;
    nlohmann::json found;
    if (run_.world().rank() == 0) {
      make_folder(store.root());
      if (!lock_.emplace(store.root()).held()) {
        warn(store.root().string() + " is on a file system without locks: take care that no second run uses it");
      }
    }
    fetch_from_mirror();
    if (run_.world().rank() == 0) {
      recovery.emplace(options_);
      found = {{"kept", recovery->ranking().entries},
               {"origin", recovery->origin()},
               {"serial", store.last_serial()},
               {"place", recovery->chosen() ? std::filesystem::absolute(recovery->chosen()->place()).string() : ""}};
    }
    require_shared(store.root());
    found = communicator_.broadcast_object(found, Topic::checkpoint);
    ranking_.entries = found.at("kept");
    origin_ = found.at("origin");
    serial_ = found.at("serial");
    const bool local = !ranking_.entries.empty();
    if (const std::string place = found.at("place"); !place.empty()) {
      const std::filesystem::path path =
          local ? store.path_of(ranking_.entries.back().name) : std::filesystem::path(place);
      state_.restore(recovery ? *recovery->chosen() : CheckpointReader(path, /*trusted=*/true),
                     options_.allow_changed_data);
    }
    for (const std::string& warning : recovery ? recovery->tidy() : std::vector<std::string>{}) {
      warn(warning);
    }
    if (local) {
      saved_position_ = position();
    }
  }

  /// The download may take longer than ranks wait for each other, so they keep exchanging.
  void fetch_from_mirror() {
    if (options_.mirror.remote.empty()) {
      return;
    }
    std::future<void> fetching;
    if (run_.world().rank() == 0) {
      fetching = std::async(std::launch::async, &Mirror<>::fetch, &mirror_.emplace(options_));
    }
    wait_for_all(
        [&](auto patience) { return !fetching.valid() || fetching.wait_for(patience) == std::future_status::ready; });
    if (fetching.valid()) {
      fetching.get();
    }
    pass_on_notices();
  }

  void wake_mirror() {
    if (mirror_) {
      mirror_->poke();
    }
  }

  void require_shared(const std::filesystem::path& folder) const {
    const World& world = run_.world();
    if (world.size() == 1) {
      return;
    }
    const std::filesystem::path path = folder / ".shared";
    std::string word = concat(std::random_device()());
    if (world.rank() == 0) {
      save_text(path, word);
    }
    word = communicator_.broadcast_object(word, Topic::checkpoint);
    std::string seen;
    // A network file system may go on saying for a while that a file is not there.
    for (const Stopwatch watch; !std::getline(std::ifstream(path), seen) || seen != word;) {
      if (watch.seconds() > 5) {
        throw InputError(concat("rank ", world.rank(), " does not see the ", folder.string(), " that rank 0 sees: ",
                                "give all ranks one folder, on a file system that their machines share"));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }

  /// The metrics of a validation that has just been made, if one has.
  Metrics fresh_scores() {
    if (std::exchange(seen_validations_, run_.validations()) == run_.validations()) {
      return {};
    }
    const Metrics& metrics = run_.validation()->metrics;
    for (const Criterion& criterion : options_.criteria) {
      if (!metrics.contains(criterion.metric) && unreported_.insert(criterion.metric).second) {
        warn(concat("checkpoints are ranked by '", criterion.metric, "', which validation does not report, so none is ",
                    "kept as the best: ", suggest(criterion.metric, names_of(metrics))));
      }
    }
    return metrics;
  }

  bool wants_average(SavePoint point) const {
    if (point == SavePoint::end) {
      return options_.average_best > 0 && run_.summary().status != Status::preempted;
    }
    return point == SavePoint::epoch && options_.average_interval > 0 &&
           run_.progress().epochs % options_.average_interval == 0;
  }

  void save(const Metrics& scores, bool average) {
    set_activity(run_.world(), "the save after update ", run_.updates());
    wait_for_writer();  // there is one copy, and the writer may still be reading it
    ranking_.add({Store::name_of(++serial_, run_.updates()), scores}, options_);
    RunState state = copy_.take(state_.capture());
    require_intact(run_.world());
    state.values["checkpoints"] = {
        {"kept", ranking_.entries}, {"criteria", json_of(options_.criteria)}, {"origin", origin_}};
    writer_.start(
        {.state = std::move(state), .ranking = ranking_, .average = average, .then = [this] { wake_mirror(); }});
    saved_position_ = position();
    since_save_.lap();
  }

  void pass_on_notices() {
    for (const auto& notices : {writer_.take_notices(), mirror_ ? mirror_->take_notices() : std::vector<Notice>{}}) {
      for (const Notice& notice : notices) {
        run_.tell(notice);
      }
    }
  }

  bool writer_idle(std::chrono::milliseconds patience) {
    const bool idle = writer_.idle_within(patience);
    pass_on_notices();
    return idle;
  }

  /// Until `ready(patience)` holds on all ranks.
  void wait_for_all(const std::function<bool(std::chrono::milliseconds)>& ready) const {
    while (!communicator_.all_reduce_and(ready(std::chrono::milliseconds(100)), Topic::checkpoint)) {
    }
  }

  void wait_for_writer() {
    wait_for_all([this](auto patience) { return writer_idle(patience); });
  }

  Run& run_;
  Communicator communicator_;
  StateAccess state_;
  CheckpointOptions options_;
  std::optional<SignalWatch> signals_;
  std::optional<FolderLock> lock_;
  HostCopy copy_;
  std::optional<Mirror<>> mirror_;
  AsyncWriter<> writer_;  // after what its thread uses, so that it ends first

  Retention ranking_;
  std::string origin_;
  std::int64_t serial_ = 0;
  std::optional<Position> saved_position_;
  std::int64_t seen_validations_ = 0;
  std::set<std::string> unreported_;
  Stopwatch since_save_;
};

}  // namespace etude::detail
