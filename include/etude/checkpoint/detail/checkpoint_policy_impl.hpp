// The foreground half of CheckpointPolicy: resumes a run, and decides when it saves.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "etude/checkpoint/checkpoint_policy.hpp"
#include "etude/checkpoint/detail/async_writer.hpp"
#include "etude/checkpoint/detail/frozen_file.hpp"
#include "etude/checkpoint/detail/host_copy.hpp"
#include "etude/checkpoint/detail/lock.hpp"
#include "etude/checkpoint/detail/mirror/mirror.hpp"
#include "etude/checkpoint/detail/recovery.hpp"
#include "etude/checkpoint/detail/shared_folder.hpp"
#include "etude/core/detail/signals.hpp"
#include "etude/core/detail/stopwatch.hpp"
#include "etude/formats/weights_file.hpp"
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
        copy_(run.world().device()),
        frozen_(run.world().rank(), probe),
        writer_(options_, run.world().rank(), lock_, notices_, probe) {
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
    if (since_folder_check_.seconds() > 1) {
      require_own_folder();
    }
    if (mirror_) {
      mirror_->current_within(std::chrono::milliseconds(0));  // which throws if the run is refused
    }
    writer_idle(std::chrono::milliseconds(0));
    if (options_.save_minutes > 0 && since_save_.seconds() >= 60 * options_.save_minutes) {
      run_.request_save();
    }
    if (signals_ && SignalWatch::signal() != 0) {
      run_.request_preemption();
    }
  }

  void save_if_due(SavePoint point, bool requested) override {
    if (awaits_shards_) {
      all_gather_shards(std::chrono::milliseconds(0));
    }
    const Metrics scores = fresh_scores();
    const bool at_interval = point == SavePoint::update && run_.every(options_.save_interval);
    const bool due = requested || at_interval || point == SavePoint::epoch || point == SavePoint::end ||
                     (!scores.empty() && state_.passes_guard(scores) && history_.ranking.would_rank(scores, options_));
    if (due && position() != saved_position_) {
      save(scores, point);
    } else if (point == SavePoint::end) {
      // The run may have died between its last commit and the exports.
      wait_for_writer();
      history_.ranking.entries.back().sound = state_.is_sound();  // the limits may have changed since
      writer_.start({.history = history_, .average = wants_average(point)});
    }
    if (point == SavePoint::end) {
      wait_for_writer();
      recommend();
    }
  }

  bool save_initial_weights(const Metrics& scores) override {
    history_.initial = {.mark = "etude/initial-" + writer_id_, .scores = scores};
    history_.lineage.writer = writer_id_;
    RunState state = state_.capture();
    std::erase_if(state.parts, [](const auto& part) { return part.first != "model"; });
    awaits_shards_ = state.writers > 1;
    nlohmann::json placed = place_frozen(state, Store::name_of(0, 0), {});
    writer_.start(
        {.state = copy_.take(std::move(state)), .history = history_, .initial = true, .placed = std::move(placed)});
    return score_in(scores, options_.criteria.front().metric) || score_in(scores, Criterion{}.metric);
  }

  void close() override {
    if (options_.mirror.remote.empty()) {
      return;
    }
    wake_mirror();
    const Stopwatch watch;
    bool current = true;
    wait_for_all(communicator_, [&](auto patience) {
      current = !mirror_ || mirror_->current_within(patience);
      return current || watch.seconds() > options_.mirror.wait_seconds;
    });
    pass_on_notices();
    if (!current) {
      warn(concat("the mirror at ", options_.mirror.remote, " lacks the end of the run: run it again to upload that"));
    }
  }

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
  using Position = std::array<std::int64_t, 5>;

  Position position() const {
    const std::int64_t updates = run_.updates();
    const Progress& now = run_.progress();
    return {updates, now.skipped_updates, now.epochs, now.batches, run_.validations()};
  }

  void warn(const std::string& message) { run_.tell({.kind = NoticeKind::warning, .message = message}); }

  /// Rank 0 looks after the folder, and tells the other ranks which checkpoint to resume.
  void resume() {
    const Store store(options_.dir);
    std::optional<Recovery> recovery;
    nlohmann::json found;
    if (run_.world().rank() == 0) {
      make_folder(store.root());
      writer_id_ = random_id();
      if (!lock_.emplace(store.root(), writer_id_).held()) {
        warn(store.root().string() + " is on a file system without locks: take care that no second run uses it");
      }
    }
    NewestCheckpoint newest;
    if (!options_.mirror.remote.empty()) {
      run_on_rank_zero(communicator_,
                       [&] { newest = mirror_.emplace(options_, *lock_, notices_).fetch_newest(/*verify=*/true); });
    } else if (lock_) {
      newest = NewestCheckpoint::find(options_, /*verify=*/true);
    }
    pass_on_notices();
    if (run_.world().rank() == 0) {
      recovery.emplace(options_, std::move(newest));
      found = {{"history", recovery->history().to_json()},
               {"writer", writer_id_},
               {"serial", std::max(store.last_serial(), mirror_ ? mirror_->last_serial() : 0)},
               {"branches", recovery->chosen() && recovery->chosen()->is_branch_point()},
               {"place", recovery->chosen() ? std::filesystem::absolute(recovery->chosen()->place()).string() : ""}};
    }
    require_shared_folder(store.root(), communicator_);
    found = communicator_.broadcast_object(found, Topic::checkpoint);
    history_ = RunHistory::from_json(found.at("history"));
    history_.criteria = options_.criteria;
    writer_id_ = found.at("writer");
    serial_ = found.at("serial");
    const bool local = !history_.ranking.entries.empty();
    if (const std::string place = found.at("place"); !place.empty()) {
      const std::filesystem::path path =
          local ? store.path_of(history_.ranking.entries.back().name) : std::filesystem::path(place);
      CheckpointReader saved = recovery ? *recovery->chosen() : CheckpointReader(path, /*trusted=*/true);
      saved.set_branch_point(found.at("branches"));
      state_.restore(saved, options_.allow_changed_data);
    }
    if (recovery) {
      recovery->tidy(notices_);
    }
    history_.initial.scores = history_.initial.mark.empty() ? Metrics{} : state_.initial_scores();
    if (is_on(run_.options().guard)) {
      validate_initial_weights();
    }
    if (local) {
      saved_position_ = position();
      review_ranking();
    }
    pass_on_notices();
  }

  /// Looks at the resumed ranking in the light of the present validation and options.
  void review_ranking() {
    std::vector<std::string> outdated;
    for (Retention::Entry& entry : history_.ranking.entries) {
      if (!run_.validation() && !std::exchange(entry.scores, {}).empty()) {
        outdated.push_back(entry.name);
      }
      entry.rejected = entry.rejected || !state_.passes_guard(entry.scores);  // as under a new guard
    }
    history_.spared.insert(outdated.begin(), outdated.end());
    if (!lock_) {
      return;
    }
    if (!outdated.empty()) {
      const std::vector<std::string> exports = files_in(options_.dir, is_ranked_export);
      notices_.warn(concat(
          "the validation data has changed, so checkpoints are ranked afresh. These are set aside ",
          "in place of being pruned: ", list_of(outdated),
          exports.empty() ? ""
                          : "; the old best weights are now " + list_of(set_aside_exports(options_.dir, exports))));
      if (std::error_code code; std::filesystem::exists(options_.dir / kLatestWeights, code)) {
        writer_.exporter().recommendation(history_).publish(options_.dir);
      }
    }
    std::vector<std::string> dropped = Retention(history_.ranking).trim(options_);
    std::erase_if(dropped, [&](const std::string& name) { return history_.spared.contains(name); });
    if (!dropped.empty()) {
      notices_.warn(concat("the run now keeps fewer checkpoints than before, so its next save prunes ",
                           list_of(dropped),
                           ": to keep them, stop it and raise keep_best (keep_nbest_models) or keep_latest"));
    }
  }

  void wake_mirror() {
    if (mirror_) {
      mirror_->poke();
    }
  }

  /// The metrics of a validation that has just been made; otherwise empty.
  Metrics fresh_scores() {
    if (std::exchange(seen_validations_, run_.validations()) == run_.validations()) {
      return {};
    }
    const Metrics& metrics = run_.validation()->metrics;
    for (const Criterion& criterion : options_.criteria) {
      if (!metrics.contains(criterion.metric) && unreported_.insert(criterion.metric).second) {
        const bool leads = criterion.metric == options_.criteria.front().metric && metrics.contains("loss");
        warn(concat("checkpoints are ranked by '", criterion.metric, "', which validation does not report, so ",
                    leads ? "the loss ranks them instead: " : "none is kept by that metric: ",
                    suggest(criterion.metric, names_of(metrics))));
      }
    }
    return metrics;
  }

  bool ends_well() const {
    const Status status = run_.summary().status;
    return status != Status::preempted && status != Status::cancelled && history_.ranking.entries.back().sound;
  }

  /// Collective. The metrics that `validate` gives for an export.
  Metrics validate_export(const std::string& name, const std::function<Metrics(const WeightReader&)>& validate) const {
    if (communicator_.rank() > 0) {
      return validate([](const std::string& /*tensor*/) { return at::Tensor(); });
    }
    const WeightsFile file(options_.dir / name);
    const std::map<std::string, Shape> shapes = file.shapes();
    return validate(
        [&](const std::string& tensor) { return shapes.contains(tensor) ? file.read(tensor) : at::Tensor(); });
  }

  /// Collective. Gives the pretrained weights a score again, if other validation data has taken their score away.
  void validate_initial_weights() {
    if (!history_.initial.mark.empty() && history_.initial.scores.empty() &&
        communicator_.all_reduce_and(!lock_ || has_mark(options_.dir / kInitialWeights, history_.initial.mark),
                                     Topic::checkpoint)) {
      history_.initial.scores = validate_export(kInitialWeights, state_.validate_initial);
    }
  }

  /// Collective. An average that has not passed the guard is removed, since people take that file by habit.
  void enter_average(const std::string& average, Recommendation& choice) {
    const Metrics scores = validate_export(average, state_.validate);
    if (!state_.passes_guard(scores)) {
      run_on_rank_zero(communicator_, [&] {
        writer_.require_own_folder();
        remove_path(options_.dir / average);
        warn(concat("removed ", average, ", which has not passed the guard"));
      });
    } else if (!scores.empty()) {
      choice.add(average, scores);
    }
  }

  /// Collective. Validates the exports that have no score yet, and chooses the weights to hand on.
  void recommend() {
    const bool validates = ends_well() && run_.validates();
    if (validates) {
      validate_initial_weights();
    }
    const std::string average = communicator_.broadcast_object(writer_.exporter().average(), Topic::checkpoint);
    Recommendation choice = writer_.exporter().recommendation(history_);
    if (validates && !average.empty()) {
      enter_average(average, choice);
    }
    run_on_rank_zero(communicator_, [&] {
      writer_.require_own_folder();
      choice.publish(options_.dir);
    });
    winner_ = communicator_.broadcast_object(choice.winner(), Topic::checkpoint);
    if (const std::optional<Notice> notice = choice.notice(); notice && validates && lock_) {
      run_.tell(*notice);
    }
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
    require_own_folder();
    wait_for_writer();  // there is one copy, and the writer may still be reading it
    const Retention on_disk = history_.ranking;
    history_.ranking.entries.push_back(
        {Store::name_of(++serial_, run_.updates()), scores, state_.is_sound(), !state_.passes_guard(scores)});
    history_.ranking.trim(options_);
    history_.lineage.writer = writer_id_;
    history_.lineage.serials[writer_id_] = serial_;
    RunState state = state_.capture();
    nlohmann::json placed = place_frozen(state, history_.ranking.entries.back().name, on_disk);
    state = copy_.take(std::move(state));
    require_intact(run_.world());
    state.values["checkpoints"] = history_.to_json();
    awaits_shards_ = state.writers > 1;
    writer_.start({.state = std::move(state),
                   .history = history_,
                   .average = wants_average(point),
                   .then = [this] { wake_mirror(); },
                   .placed = std::move(placed)});
    saved_position_ = position();
    since_save_.lap();
  }

  /// Call only when all ranks' writers are idle, since a writer sweeps partial folders away.
  nlohmann::json place_frozen(RunState& state, const std::string& name, const Retention& on_disk) {
    const Store store(options_.dir);
    FrozenFile::Folders folders{.partial = store.partial_of(name, writer_id_),
                                .earlier = {store.partial_of(Store::name_of(0, 0), writer_id_)}};
    for (const Retention::Entry& entry : on_disk.entries) {
      folders.earlier.insert(folders.earlier.begin(), store.path_of(entry.name));
    }
    if (const std::vector<Retention::Entry>& kept = history_.ranking.entries; kept.size() > 1) {
      folders.fallback = store.path_of(kept[kept.size() - 2].name);
    }
    return frozen_.place(state, run_.module().parameters(), folders);
  }

  void require_own_folder() {
    since_folder_check_.lap();
    writer_.require_own_folder();
  }

  void pass_on_notices() {
    for (const Notice& notice : notices_.take()) {
      run_.tell(notice);
    }
  }

  bool writer_idle(std::chrono::milliseconds patience) {
    const bool idle = writer_.idle_within(patience);
    pass_on_notices();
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

  void wait_for_writer() {
    while (awaits_shards_) {
      all_gather_shards(std::chrono::milliseconds(100));
    }
    wait_for_all(communicator_, [this](auto patience) { return writer_idle(patience); });
  }

  Run& run_;
  Communicator communicator_;
  StateAccess state_;
  CheckpointOptions options_;
  std::optional<SignalWatch> signals_;
  NoticeQueue notices_;
  std::optional<FolderLock> lock_;  // rank 0's
  HostCopy copy_;
  FrozenFile frozen_;
  std::optional<Mirror<>> mirror_;
  AsyncWriter<> writer_;  // after the members that its thread uses, so that the thread ends first

  RunHistory history_;
  std::string writer_id_;
  std::string winner_;
  bool awaits_shards_ = false;
  std::int64_t serial_ = 0;
  std::optional<Position> saved_position_;
  std::int64_t seen_validations_ = 0;
  std::set<std::string> unreported_;
  Stopwatch since_save_;
  Stopwatch since_folder_check_;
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
