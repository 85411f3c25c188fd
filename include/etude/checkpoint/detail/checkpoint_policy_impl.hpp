// The checkpointer that CheckpointPolicy makes: composes its parts, and keeps the run's history.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/checkpoint/checkpoint_policy.hpp"
#include "etude/checkpoint/detail/export_validator.hpp"
#include "etude/checkpoint/detail/held_folder.hpp"
#include "etude/checkpoint/detail/resumption.hpp"
#include "etude/checkpoint/detail/save_schedule.hpp"
#include "etude/checkpoint/detail/saver.hpp"
#include "etude/core/detail/signals.hpp"
#include "etude/policy/detail/rank_checks.hpp"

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
        notices_([&run](const Notice& notice) { run.tell(notice); }),
        folder_(options_, communicator_, notices_),
        saver_(options_, communicator_, folder_.lock(), notices_, probe, [this] { folder_.wake_mirror(); }),
        schedule_(run, options_, state_.passes_guard, notices_),
        exports_(options_.dir, communicator_, folder_.lock(),
                 {state_.validate, state_.validate_initial, state_.passes_guard}, notices_) {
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
  }

  CheckpointManager(const CheckpointManager&) = delete;
  CheckpointManager& operator=(const CheckpointManager&) = delete;

  void poll() override {
    folder_.poll();
    saver_.poll();
    if (schedule_.is_due_by_clock()) {
      run_.request_save();
    }
    if (signals_ && SignalWatch::signal() != 0) {
      run_.request_preemption();
    }
  }

  void save_if_due(SavePoint point, bool requested) override {
    saver_.commit_if_written();
    const Metrics scores = schedule_.fresh_scores();
    if (schedule_.is_due(point, requested, scores, history_.ranking)) {
      save(scores, point);
    } else if (point == SavePoint::end) {
      // The run may have died between its last commit and the exports.
      saver_.wait();
      history_.ranking.entries.back().sound = state_.is_sound();  // the limits may have changed since
      saver_.export_again(history_, wants_average(point));
    }
    if (point == SavePoint::end) {
      saver_.wait();
      winner_ = exports_.recommend(saver_.exporter(), history_, ends_well() && run_.validates());
    }
  }

  bool save_initial_weights(const Metrics& scores) override {
    history_.initial = {.mark = "etude/initial-" + writer_id_, .scores = scores};
    history_.lineage.writer = writer_id_;
    RunState state = state_.capture();
    saver_.save_initial(std::move(state), run_.module().parameters(), history_);
    return score_in(scores, options_.criteria.front().metric) || score_in(scores, Criterion{}.metric);
  }

  void close() override { folder_.close(); }

  std::optional<BestScore> best_score() const override {
    if (options_.keep_best == 0) {
      return std::nullopt;
    }
    const Criterion& criterion = options_.criteria.front();
    BestScore best{criterion.metric, criterion.better, score_in(history_.initial.scores, criterion.metric)};
    for (const std::string& name : history_.ranking.best(criterion, 1)) {
      if (const auto score = score_in(history_.ranking.scores_of(name), best.metric);
          beats(score, best.value, best.better)) {
        best.value = score;
      }
    }
    return best;
  }

  std::filesystem::path weights_file() const override { return winner_.empty() ? "" : options_.dir / winner_; }

 private:
  void resume() {
    Resumption resumption = resume_run(folder_, options_, communicator_, state_.restore, notices_.queue());
    history_ = std::move(resumption.history);
    writer_id_ = std::move(resumption.writer_id);
    serial_ = resumption.last_serial;
    history_.initial.scores = history_.initial.mark.empty() ? Metrics{} : state_.initial_scores();
    if (is_on(run_.options().guard)) {
      exports_.score_initial(history_.initial);
    }
    schedule_.begin(/*is_saved=*/!history_.ranking.entries.empty());
    if (!history_.ranking.entries.empty()) {
      review_ranking();
    }
    notices_.pass_on_queued();
  }

  /// Looks at the resumed ranking in the light of the present validation and options.
  void review_ranking() {
    const std::vector<std::string> outdated =
        review_scores(history_, /*comparable=*/run_.validation().has_value(), state_.passes_guard);
    if (communicator_.rank() > 0) {
      return;
    }
    if (!outdated.empty()) {
      set_outdated_exports_aside(options_.dir, outdated, saver_.exporter().recommendation(history_), notices_.queue());
    }
    warn_if_fewer_are_kept(history_, options_, notices_.queue());
  }

  bool ends_well() const {
    const Status status = run_.summary().status;
    return status != Status::preempted && status != Status::cancelled && history_.ranking.entries.back().sound;
  }

  bool wants_average(SavePoint point) const {
    if (point == SavePoint::end) {
      return options_.average_best > 0 && ends_well();
    }
    return point == SavePoint::epoch && options_.average_interval > 0 &&
           run_.progress().epochs % options_.average_interval == 0;
  }

  void save(const Metrics& scores, SavePoint point) {
    set_activity(run_.world(), "the save after update ", run_.updates());
    folder_.require_own();
    saver_.wait();
    const Retention on_disk = history_.ranking;
    history_.ranking.entries.push_back(
        {Store::name_of(++serial_, run_.updates()), scores, state_.is_sound(), !state_.passes_guard(scores)});
    history_.ranking.trim(options_);
    history_.lineage.writer = writer_id_;
    history_.lineage.serials[writer_id_] = serial_;
    RunState state = state_.capture();
    saver_.save(std::move(state), run_.module().parameters(), history_, on_disk, wants_average(point));
    schedule_.note_save();
  }

  Run& run_;
  Communicator communicator_;
  StateAccess state_;
  CheckpointOptions options_;
  std::optional<SignalWatch> signals_;
  NoticeRelay notices_;
  HeldFolder<> folder_;
  Saver<> saver_;  // after the members that its thread uses, so that the thread ends first
  SaveSchedule schedule_;
  ExportValidator<> exports_;

  RunHistory history_;
  std::string writer_id_;
  std::int64_t serial_ = 0;
  std::string winner_;
};

template <class Lazy>
std::unique_ptr<Checkpointer> make_checkpoint_manager(Run& run, const StateAccess& state,
                                                      const CheckpointOptions& options, const StageProbe& probe) {
  return std::make_unique<CheckpointManager<Lazy>>(run, state, options, probe);
}

#ifdef ETUDE_COMPILED
template std::unique_ptr<Checkpointer> make_checkpoint_manager<void>(Run&, const StateAccess&, const CheckpointOptions&,
                                                                     const StageProbe&);
#endif

}  // namespace etude::detail
