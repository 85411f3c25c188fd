// One call to `fit`: everything that the epoch loop does apart from touching a batch.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "etude/core/random.hpp"
#include "etude/core/run.hpp"
#include "etude/loop/admission.hpp"
#include "etude/loop/feed.hpp"
#include "etude/loop/ledger.hpp"
#include "etude/loop/packing.hpp"
#include "etude/loop/parts_state.hpp"
#include "etude/loop/stop_rules.hpp"
#include "etude/loop/torch_state.hpp"
#include "etude/loop/updater.hpp"

namespace etude::detail {

/// Moves the model to its device.
inline Parts placed(Parts parts) {
  const c10::InferenceMode trainable(false);
  parts.module.to(parts.world.device());
  return parts;
}

class Session final : public Resumable {
 public:
  Session(Parts parts, const FitOptions& options)
      : options_(check(options)),
        parts_(placed(std::move(parts))),
        torch_(parts_.world.device(), options_.deterministic),
        mode_(parts_.module, /*training=*/true),
        clock_(parts_.world.device()),
        updater_(parts_, options_, clock_),
        average_(options_.running_average, updater_.parameters()),
        ledger_(parts_, options_, updater_.parameters(), clock_, average_),
        progress_(ledger_.progress()),
        base_rates_(parts_.optimizer.base_rates()) {}

  const Parts& parts() const { return parts_; }

  void begin(const DataFacts& train, const DataFacts& valid) {
    validates_ = valid.given;
    if (!validates_ && options_.early_stopping.patience > 0) {
      throw InputError("early stopping needs validation data: pass some to fit, or set its patience to 0");
    }
    if (!validates_ && parts_.scheduler.cadence() == Cadence::metric) {
      throw InputError(concat("the scheduler watches '", parts_.scheduler.metric(), "': pass validation data to fit"));
    }
    rejected_ = std::ssize(train.rejects) + std::ssize(valid.rejects);
    identity_ = identity_of(parts_, options_, train, valid);
    if (parts_.make_checkpointer) {
      checkpointer_ = parts_.make_checkpointer(*this);
    }
    patience_.watch(options_.early_stopping);
    if (patience_.exhausted(options_.early_stopping) && may_update()) {
      request_stop();
    }
    parts_.hooks.on_fit_begin(*this);
    for (const DataFacts* facts : {&train, &valid}) {
      const std::vector<Notice> notices = resumed_ && !data_changed_ ? std::vector<Notice>{} : facts->notices();
      early_notices_->insert(early_notices_->end(), notices.begin(), notices.end());
    }
    const std::vector<Notice> held = *std::exchange(early_notices_, std::nullopt);
    for (const Notice& notice : held) {
      tell(notice);
    }
    ledger_.skip_time();
  }

  /// Whether a stop was asked for, as opposed to a limit being reached.
  bool interrupted() const { return status_ != Status::finished; }
  bool may_update() const { return !interrupted() && !ledger_.reached_limit(); }
  bool has_epochs_left() const { return may_update() && progress_.epochs < options_.max_epoch; }

  FeedPlan begin_epoch() {
    if (progress_.batches == 0) {
      ledger_.begin_epoch();
      parts_.hooks.on_epoch_begin(*this);
    } else {
      parts_.hooks.on_epoch_resume(*this);
    }
    return {.device = parts_.world.device(),
            .seed = options_.seed,
            .epoch = progress_.epochs,
            .first = progress_.batches,
            .before_draw = [this](std::int64_t index) { seed(Draw::source, index); },
            .clock = &clock_};
  }

  void expect_batches(std::optional<std::int64_t> count) { progress_.batches_in_epoch = count; }

  void begin_update() {
    parts_.hooks.on_update_begin(*this);
    updater_.begin();
  }

  void accumulate(BatchNote note, Step step) {
    seed(Draw::training, note.index);
    ++progress_.batches;
    updater_.accumulate(std::move(note), step);
  }

  void end_update() {
    ledger_.settle();  // the rate depends on whether the update before this one was applied
    std::vector<double> rates = next_rates();
    auto verdict = updater_.finish(rates);
    ledger_.post(std::move(verdict), std::move(rates));
    if (every(options_.log_interval)) {
      ledger_.report_interval();
    }
    parts_.hooks.on_update_end(*this);
  }

  /// Reports the epoch's training, once its data has run out.
  void report_epoch() {
    if (progress_.batches == 0) {
      throw InputError(concat("the training data has no batches in epoch ", epoch(),
                              ": check its filters, and that begin() starts a new pass each time"));
    }
    train_ = ledger_.epoch_report();
    parts_.hooks.on_report(*train_);
  }

  void end_epoch() {
    if (valid_ && parts_.scheduler.cadence() == Cadence::metric) {
      parts_.scheduler.observe(metric_for("the scheduler", valid_->metrics, parts_.scheduler.metric()));
    }
    parts_.hooks.on_epoch_end(*this);
    ++progress_.epochs;
    progress_.batches = 0;
    reach(Moment::epoch);
  }

  /// A place from which the run could go on, and so where it may be saved.
  void reach(Moment moment) {
    if (!checkpointer_) {
      return;
    }
    checkpointer_->poll();
    if (preemption_requested_ && has_epochs_left()) {
      status_ = Status::preempted;
    }
    checkpointer_->reach(moment, std::exchange(save_requested_, false));
  }

  bool validation_due() const { return validates_ && every(options_.validate_interval); }

  /// Whether `max_update` has left weights that no validation has seen.
  bool needs_last_validation() const {
    return validates_ && !interrupted() && (!valid_ || valid_->updates != progress_.updates);
  }

  void begin_validation() {
    ledger_.settle();
    ledger_.book_time();
    average_.apply();
    parts_.hooks.on_validation_begin(*this);
  }

  /// A validation that only `max_update` called for does not try the patience: a longer run would not have made it.
  void end_validation(Report report, bool scheduled) {
    ++validations_;
    valid_ = ledger_.stamped(std::move(report));
    parts_.hooks.on_report(*valid_);
    const EarlyStopping& rule = options_.early_stopping;
    if (scheduled && rule.patience > 0 && patience_.observe(rule, valid_->metrics) && may_update()) {
      tell({.message = concat("stopping: '", rule.metric, "' has not improved in ", patience_.waited, " validations")});
      request_stop();
    }
    parts_.hooks.on_validation_end(*this);
    average_.withdraw();
    ledger_.skip_time();
  }

  Summary finish() {
    // Otherwise an epoch's report has covered the last updates, or the next one of a resumed run will.
    if (options_.log_interval > 0 && progress_.batches > 0 && status_ != Status::preempted) {
      ledger_.report_interval();
    }
    ledger_.settle();
    reach(Moment::end);
    average_.apply();
    parts_.hooks.on_fit_end(*this);
    return summary();
  }

  const FitOptions& options() const override { return options_; }
  const World& world() const override { return parts_.world; }
  ModuleView module() const override { return parts_.module; }
  std::int64_t epoch() const override { return progress_.epochs + 1; }
  const Progress& progress() const override { return progress_; }
  double running_loss() const override { return ledger_.running_loss(); }
  double rate() const override { return ledger_.rate(); }
  bool every(std::int64_t interval) const override { return ledger_.every(interval); }
  const std::optional<Report>& validation() const override { return valid_; }
  void request_stop() override { status_ = Status::early_stopped; }
  void request_save() override { save_requested_ = can_save("request_save"); }
  void request_preemption() override { preemption_requested_ = can_save("request_preemption"); }
  bool resumed() const override { return resumed_; }
  bool validates() const override { return validates_; }
  std::int64_t validations() const override { return validations_; }

  void tell(const Notice& notice) override {
    early_notices_ ? early_notices_->push_back(notice) : parts_.hooks.on_notice(notice);
  }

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
            .rejected_utterances = rejected_,
            .seconds = earlier_seconds_ + watch_.seconds(),
            .train = progress_.batches == 0 && train_ ? *train_ : ledger_.epoch_report(),
            .valid = valid_};
  }

  RunState capture() override {
    ledger_.settle();
    ledger_.book_time();
    earlier_seconds_ += watch_.lap();
    RunState state = PartsState(parts_, average_).capture();
    state.values.update(pack(*this));
    state.values["identity"] = identity_;
    return state;
  }

  void restore(const SavedState& saved, bool allow_changed_data) override {
    Succession succession(identity_, saved, allow_changed_data);
    const std::vector<double> rates = saved.values().at("base_rates");
    if (rates.size() != base_rates_.size()) {
      Succession::refuse_resume(saved,
                                concat("the optimizer had ", rates.size(), " groups and has ", base_rates_.size()));
    }
    if (rates != base_rates_) {
      succession.warnings.push_back(concat("the learning rates stay the checkpoint's, ", at::ArrayRef(rates), ", not ",
                                           at::ArrayRef(base_rates_), ": change them through the scheduler"));
    }
    const std::vector<std::string> more = PartsState(parts_, average_).restore(saved);
    unpack(saved.values(), *this);
    resumed_ = true;
    data_changed_ = succession.data_changed;
    progress_.batches = data_changed_ ? 0 : progress_.batches;
    tell({.message = concat("resuming from ", saved.place(), " in epoch ", epoch(), ", after ", progress_.updates,
                            " updates")});
    for (const auto& warnings : {succession.warnings, more}) {
      for (const std::string& warning : warnings) {
        tell({.kind = NoticeKind::warning, .message = warning});
      }
    }
  }

  void fields(const auto& visit) {
    visit("ledger", ledger_);
    visit("updater", updater_);
    visit("base_rates", base_rates_);
    visit("seconds", earlier_seconds_);
    visit("patience", patience_);
    visit("validations", validations_);
    visit("train", train_);
    visit("valid", valid_);
  }

 private:
  bool can_save(const std::string& request) const {
    if (!parts_.make_checkpointer) {
      throw Error("a callback called " + request + ", but nothing can save: give the trainer a CheckpointPolicy");
    }
    return true;
  }

  void seed(Draw draw, std::int64_t index) { torch_.seed(derive_seed(options_.seed, draw, progress_.epochs, index)); }

  std::vector<double> next_rates() const {
    const std::int64_t step =
        1 + (parts_.scheduler.cadence() == Cadence::update ? progress_.updates : progress_.epochs);
    std::vector<double> rates = base_rates_;
    for (double& rate : rates) {
      rate = parts_.scheduler.rate(rate, step);
      require_option(std::isfinite(rate) && rate >= 0, "the scheduler's rate", rate, "finite, and 0 or more");
    }
    return rates;
  }

  FitOptions options_;
  Parts parts_;
  TorchState torch_;
  ModeScope mode_;
  PhaseClock clock_;
  Updater updater_;
  WeightAverage average_;
  mutable Ledger ledger_;  // reading a verdict changes what the host knows, not the run
  Progress& progress_;
  std::vector<double> base_rates_;
  Stopwatch watch_;

  bool validates_ = false;
  std::int64_t rejected_ = 0;
  Status status_ = Status::finished;
  Patience patience_;
  std::optional<Report> train_;
  std::optional<Report> valid_;
  std::int64_t validations_ = 0;

  Identity identity_;
  double earlier_seconds_ = 0;
  bool resumed_ = false;
  bool data_changed_ = false;
  bool save_requested_ = false;
  bool preemption_requested_ = false;
  std::optional<std::vector<Notice>> early_notices_{std::in_place};  // held until the reporters have begun
  std::unique_ptr<Checkpointer> checkpointer_;
};

}  // namespace etude::detail
