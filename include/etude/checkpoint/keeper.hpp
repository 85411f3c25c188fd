// The foreground half of checkpointing: resumes a run, and decides when it saves.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "etude/checkpoint/host_copy.hpp"
#include "etude/checkpoint/lock.hpp"
#include "etude/checkpoint/recovery.hpp"
#include "etude/checkpoint/signals.hpp"
#include "etude/checkpoint/writer.hpp"
#include "etude/core/stopwatch.hpp"

namespace etude::detail {

class Keeper final : public Checkpointer {
 public:
  Keeper(Resumable& run, CheckpointOptions options, const StageProbe& probe)
      : run_(run), options_(std::move(options)), copy_(run.world().device()), writer_(options_, probe) {
    require_matches("export_excludes", options_.export_excludes, names_of(run.module().state_dict()));
    if (options_.average_best > 0 && !run.validates()) {
      throw InputError("averaging the best checkpoints needs validation data: pass some to fit, or average none");
    }
    if (options_.handle_signals) {
      signals_.emplace();
    }
    resume();
    seen_validations_ = run.validations();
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

  void reach(Moment moment, bool requested) override {
    const Metrics scores = fresh_scores();
    const bool at_interval = moment == Moment::update && run_.every(options_.save_interval);
    const bool due = requested || at_interval || moment == Moment::epoch || moment == Moment::end ||
                     (!scores.empty() && ranking_.would_rank(scores, options_));
    if (due && position() != saved_position_) {
      save(scores, wants_average(moment));
    } else if (moment == Moment::end) {
      // The run may have died between its last commit and the exports.
      wait_for_writer();
      writer_.start({.ranking = ranking_, .average = wants_average(moment)});
    }
    if (moment == Moment::end) {
      wait_for_writer();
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

  void resume() {
    const Store store(options_.dir);
    make_folder(store.root());
    if (!lock_.emplace(store.root()).held()) {
      warn(store.root().string() + " is on a file system without locks: take care that no second run uses it");
    }
    const Recovery recovery(options_);
    if (recovery.chosen()) {
      run_.restore(*recovery.chosen(), options_.allow_changed_data);
    }
    for (const std::string& warning : recovery.tidy()) {
      warn(warning);
    }
    ranking_ = recovery.ranking();
    origin_ = recovery.origin();
    serial_ = store.last_serial();
    if (recovery.is_local()) {
      saved_position_ = position();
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

  bool wants_average(Moment moment) const {
    if (moment == Moment::end) {
      return options_.average_best > 0 && run_.summary().status != Status::preempted;
    }
    return moment == Moment::epoch && options_.average_interval > 0 &&
           run_.progress().epochs % options_.average_interval == 0;
  }

  void save(const Metrics& scores, bool average) {
    wait_for_writer();  // there is one copy, and the writer may still be reading it
    ranking_.add({Store::name_of(++serial_, run_.updates()), scores}, options_);
    RunState state = copy_.take(run_.capture());
    state.values["checkpoints"] = {
        {"kept", ranking_.entries}, {"criteria", json_of(options_.criteria)}, {"origin", origin_}};
    writer_.start({.state = std::move(state), .ranking = ranking_, .average = average});
    saved_position_ = position();
    since_save_.lap();
  }

  bool writer_idle(std::chrono::milliseconds patience) {
    const bool idle = writer_.idle_within(patience);
    for (const Notice& notice : writer_.take_notices()) {
      run_.tell(notice);
    }
    return idle;
  }

  void wait_for_writer() {
    while (!writer_idle(std::chrono::milliseconds(100))) {
    }
  }

  Resumable& run_;
  CheckpointOptions options_;
  std::optional<SignalWatch> signals_;
  std::optional<FolderLock> lock_;
  HostCopy copy_;
  CheckpointWriter writer_;  // after what its thread uses, so that it ends first

  Ranking ranking_;
  std::string origin_;
  std::int64_t serial_ = 0;
  std::optional<Position> saved_position_;
  std::int64_t seen_validations_ = 0;
  std::set<std::string> unreported_;
  Stopwatch since_save_;
};

}  // namespace etude::detail
