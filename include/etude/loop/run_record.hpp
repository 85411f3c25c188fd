// What a run consists of: as callbacks see it, and as a checkpoint stores it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "etude/loop/council.hpp"
#include "etude/loop/ledger.hpp"
#include "etude/loop/parts_state.hpp"
#include "etude/loop/updater.hpp"

namespace etude::detail {

/// Session moves it on.
class RunRecord : public Resumable {
 public:
  const FitOptions& options() const override { return options_; }
  const World& world() const override { return team_.world; }
  ModuleView module() const override { return team_.module; }
  bool resumed() const override { return resumed_; }
  std::int64_t epoch() const override { return progress_.epochs + 1; }
  const Progress& progress() const override { return progress_; }
  double running_loss() const override { return ledger_.running_loss(); }
  double rate() const override { return ledger_.rate(); }
  bool every(std::int64_t interval) const override { return ledger_.every(interval); }
  const std::optional<Report>& validation() const override { return valid_; }
  bool validates() const override { return valid_data_.given; }
  std::int64_t validations() const override { return validations_; }
  void request_stop() override { council_.wish(Council::kStop); }
  void request_save() override { wish_to_save(Council::kSave, "request_save"); }
  void request_preemption() override { wish_to_save(Council::kPreempt, "request_preemption"); }
  void tell(const Notice& notice) override { team_.mail.tell(notice); }

  std::int64_t updates() const override {
    ledger_.settle();
    return progress_.updates;
  }

  Update last_update() const override {
    ledger_.settle();
    return ledger_.last_update();
  }

  Summary summary() const override {
    ledger_.settle();
    return {.status = status_,
            .updates = progress_.updates,
            .skipped_updates = progress_.skipped_updates,
            .utterances = progress_.utterances,
            .epochs = progress_.epochs,
            .rejected_utterances = std::ssize(train_data_.rejects) + std::ssize(valid_data_.rejects),
            .seconds = earlier_seconds_ + watch_.seconds(),
            .train = progress_.batches == 0 && train_ ? *train_ : ledger_.epoch_report(),
            .valid = valid_,
            .dropped_utterances = dropped_,
            .unreadable_utterances = std::ssize(team_.unreadable.keys)};
  }

  StateAccess state_access() {
    return {
        .capture = [this] { return capture(); },
        .restore = [this](const SavedState& saved, bool allow_changed_data) { restore(saved, allow_changed_data); }};
  }

  void fields(const auto& visit) {
    visit("ledger", ledger_);
    visit("updater", updater_);
    visit("base_rates", base_rates_);
    visit("seconds", earlier_seconds_);
    visit("turns", turns_);
    visit("lead_rank", lead_rank_);
    visit("dropped_utterances", dropped_);
    visit("patience", patience_);
    visit("validations", validations_);
    visit("train", train_);
    visit("valid", valid_);
  }

 private:
  friend class Session;

  RunRecord(Team& team, const FitOptions& options, const DataFacts& train, const DataFacts& valid)
      : team_(team),
        options_(check(options)),
        train_data_(train.pooled(team.world)),
        valid_data_(valid.pooled(team.world)),
        identity_(agreed_identity(team, options_, train_data_, valid_data_)),
        clock_(team.world.device()),
        updater_(team, options_, clock_),
        traits_(team.engine->traits()),
        average_(options_.running_average, team.engine->parameters()),
        ledger_(team, options_, clock_, average_),
        progress_(ledger_.progress()),
        council_(team.mail, traits_.stop_with_shortest),
        base_rates_(team.optimizer.base_rates()) {
    team.unreadable.limit = options_.max_unreadable;
  }

  RunState capture() {
    ledger_.share();
    ledger_.book_time();
    share_buffers();
    earlier_seconds_ += watch_.lap();
    RunState state = PartsState(team_, average_).capture();
    state.values.update(pack(*this));
    state.values["identity"] = identity_;
    return state;
  }

  void restore(const SavedState& saved, bool allow_changed_data) {
    Succession succession(identity_, saved, allow_changed_data);
    succession.compare_rates(base_rates_, saved);
    const std::vector<std::string> more = PartsState(team_, average_).restore(saved);
    refresh_weights();
    unpack(saved.values(), *this);
    resumed_ = true;
    data_changed_ = succession.data_changed;
    progress_.batches = data_changed_ ? 0 : progress_.batches;
    lead_rank_ = std::min(lead_rank_, world().size() - 1);
    team_.mail.announce({.message = concat("resuming from ", saved.place(), " in epoch ", epoch(), ", after ",
                                           progress_.updates, " updates")});
    for (const auto& warnings : {succession.warnings, more}) {
      for (const std::string& warning : warnings) {
        team_.mail.announce({.kind = NoticeKind::warning, .message = warning});
      }
    }
  }

  void wish_to_save(Council::Wish wish, const std::string& request) {
    if (!team_.make_checkpointer) {
      throw Error("a callback called " + request + ", but nothing can save: give the trainer a CheckpointPolicy");
    }
    council_.wish(wish);
  }

  /// Always from the same rank, so that the result does not depend on how often it is done.
  void share_buffers() const { team_.engine->share_buffers(lead_rank_); }

  void refresh_weights() const {
    gather(world(), Topic::weights);  // a rank that has failed says so here, where the others can hear it
    team_.engine->refresh_weights();
  }

  Team& team_;
  FitOptions options_;
  DataFacts train_data_;
  DataFacts valid_data_;
  Identity identity_;
  PhaseClock clock_;
  Updater updater_;
  EngineTraits traits_;
  WeightAverage average_;
  mutable Ledger ledger_;  // reading a verdict changes what the host knows, not the run
  Progress& progress_;
  Council council_;
  std::vector<double> base_rates_;

  Stopwatch watch_;
  double earlier_seconds_ = 0;
  std::int64_t turns_ = 0;  // the most batches that one rank has taken in this epoch
  int lead_rank_ = 0;       // the first that has data in this epoch
  std::int64_t dropped_ = 0;
  Status status_ = Status::finished;
  Patience patience_;
  std::int64_t validations_ = 0;
  std::optional<Report> train_;
  std::optional<Report> valid_;
  bool resumed_ = false;
  bool data_changed_ = false;
};

}  // namespace etude::detail
