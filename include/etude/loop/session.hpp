// One call to `fit`: everything that the epoch loop does apart from touching a batch.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "etude/core/random.hpp"
#include "etude/loop/dropped.hpp"
#include "etude/loop/feed.hpp"
#include "etude/loop/run_record.hpp"
#include "etude/loop/torch_state.hpp"

namespace etude::detail {

/// The steps of the loop, in the order in which it takes them. With several ranks, all take the same steps.
class Session final : public RunRecord {
 public:
  Session(Team& team, const FitOptions& options, const DataFacts& train, const DataFacts& valid)
      : RunRecord(team, options, train, valid),
        torch_(team.world.device(), options.deterministic),
        mode_(team.module, /*training=*/true) {}

  void begin() {
    team_.mail.hold();
    if (team_.make_checkpointer) {
      checkpointer_ = team_.make_checkpointer(*this);
    }
    patience_.watch(options_.early_stopping);
    if (patience_.exhausted(options_.early_stopping) && may_update()) {
      request_stop();
    }
    team_.hooks.on_fit_begin(*this);
    team_.mail.release();
    if (!traits_.description.empty()) {
      team_.mail.announce({.message = traits_.description});
    }
    if (team_.optimizer.needs_closure() && (options_.grad_clip > 0 || options_.grad_noise.scale > 0)) {
      team_.mail.announce(
          {.message = "L-BFGS needs the loss's true gradient, so grad_clip and grad_noise have no effect"});
    }
    if (!resumed_ || data_changed_) {
      train_data_.announce(team_.mail);
      valid_data_.announce(team_.mail);
    }
    agree();
    ledger_.skip_time();
  }

  /// Whether a stop was asked for, as opposed to a limit being reached.
  bool interrupted() const { return status_ != Status::finished; }
  bool may_update() const { return !interrupted() && !ledger_.reached_limit(); }
  bool has_epochs_left() const { return may_update() && progress_.epochs < options_.max_epoch; }

  FeedPlan begin_epoch() {
    doing(world(), "the start of epoch ", epoch());
    if (progress_.batches == 0) {
      turns_ = 0;
      ledger_.begin_epoch();
      team_.hooks.on_epoch_begin(*this);
    } else {
      team_.hooks.on_epoch_resume(*this);
    }
    FeedPlan plan = share_of(world(), train_data_.dealing, progress_.batches, turns_);
    plan.seed = options_.seed;
    plan.epoch = progress_.epochs;
    plan.before_draw = [this](std::int64_t index) { seed(Draw::source, index); };
    plan.clock = &clock_;
    return plan;
  }

  /// `count` is the length of this rank's source, and `more` whether it has a batch for this rank.
  void expect_batches(std::optional<std::int64_t> count, bool more) {
    const int sources = train_data_.dealing == Dealing::per_rank ? world().size() : 1;
    progress_.batches_in_epoch = count ? std::optional(*count * sources) : std::nullopt;
    agree(more);
    lead_rank_ = progress_.batches == 0 ? council_.first_with_data() : lead_rank_;
  }

  /// Meets the other ranks, to learn of their data and their callbacks' wishes.
  void agree(std::optional<bool> more = {}) {
    const TraceSpan span("etude::agreement");
    if (more) {
      council_.set_more(*more);
    }
    if (checkpointer_) {
      checkpointer_->poll();
    }
    ledger_.absorb(council_.meet(ledger_.take_unshared()));
    if (council_.take(Council::kStop) && !interrupted()) {
      status_ = Status::early_stopped;
    }
  }

  /// Whether the epoch has batches left, on any rank.
  bool more() const { return council_.more(); }

  void begin_update() {
    tell_model_of_updates();
    team_.hooks.on_update_begin(*this);
    updater_.begin();
  }

  /// Whether this rank takes another batch into the window, given whether it has one.
  bool takes(bool more) const {
    return traits_.stop_with_shortest && updater_.taken() > 0 ? all_agree(world(), Topic::batch, more) : more;
  }

  /// `step` owns its batch, which an optimizer may ask to run again.
  void accumulate(BatchNote note, std::function<StepOutput()> step) {
    team_.unreadable.require_allowed(note.unreadable);
    const auto seeded = [this, index = note.index, step = std::move(step)] {
      seed(Draw::training, index);
      return step();
    };
    updater_.accumulate(std::move(note), seeded, ledger_.attempt());
  }

  void end_update() {
    try {
      ledger_.settle();  // the rate depends on whether the update before this one was applied
    } catch (const Error&) {
      updater_.restore_buffers();  // the run has ended with that update, so this one leaves no trace
      throw;
    }
    Schedule schedule = team_.roster.next(base_rates_, progress_, ledger_.passed_over());
    Window window;
    auto verdict = updater_.finish(schedule, ledger_.attempt(), window);
    progress_.batches += window.batches;
    turns_ += window.turns;
    if (traits_.share_buffers_each_update) {
      share_buffers();
    }
    doing(world(), "the callbacks or the loading after update ", ledger_.attempt());
    ledger_.post(std::move(verdict), std::move(schedule.rates));
    if (every(options_.log_interval)) {
      ledger_.report_interval();
    }
    team_.hooks.on_update_end(*this);
  }

  /// Reports the epoch's training, once its data has run out. `left` is what this rank did not get to.
  void report_epoch(const std::vector<BatchNote>& left) {
    if (progress_.batches == 0) {
      throw InputError(concat("the training data has no batches in epoch ", epoch(),
                              traits_.stop_with_shortest ? " on some rank" : "",
                              ": check its filters, and that begin() starts a new pass each time"));
    }
    ledger_.share();
    if (traits_.stop_with_shortest) {
      dropped_ += report_dropped(team_.mail, left, epoch());
    }
    train_ = ledger_.epoch_report();
    team_.mail.publish(*train_);
  }

  void end_epoch() {
    for (AnyScheduler* scheduler : team_.roster.watchers()) {
      scheduler->observe(metric_for("the scheduler", valid_.value().metrics, scheduler->metric()));
    }
    team_.hooks.on_epoch_end(*this);
    ++progress_.epochs;
    progress_.batches = 0;
    agree();
    reach(Moment::epoch);
  }

  /// A place from which the run could go on, and so where it may be saved.
  void reach(Moment moment) {
    if (council_.take(Council::kPreempt) && has_epochs_left()) {
      status_ = Status::preempted;
    }
    if (checkpointer_) {
      const TraceSpan span("etude::checkpoint");
      checkpointer_->reach(moment, council_.take(Council::kSave));
    }
  }

  bool validation_due() const { return validates() && every(options_.validate_interval); }

  /// Whether `max_update` has left weights that no validation has seen.
  bool needs_last_validation() const {
    return validates() && !interrupted() && (!valid_ || valid_->updates != progress_.updates);
  }

  /// Gives how the validation data is dealt.
  Dealing begin_validation() {
    doing(world(), "validation");
    ledger_.share();
    ledger_.book_time();
    share_buffers();
    if (average_.apply()) {
      refresh_weights();
    }
    tell_model_of_updates();
    team_.hooks.on_validation_begin(*this);
    return valid_data_.dealing;
  }

  /// A validation that only `max_update` called for does not try the patience: a longer run would not have made it.
  void end_validation(Report report, bool scheduled) {
    ++validations_;
    valid_ = ledger_.stamped(std::move(report));
    team_.mail.publish(*valid_);
    const EarlyStopping& rule = options_.early_stopping;
    if (scheduled && rule.patience > 0 && patience_.observe(rule, valid_->metrics) && may_update()) {
      tell({.message = concat("stopping: '", rule.metric, "' has not improved in ", patience_.waited, " validations")});
      request_stop();
    }
    team_.hooks.on_validation_end(*this);
    if (average_.withdraw()) {
      refresh_weights();
    }
    agree();
    ledger_.skip_time();
  }

  Summary finish() {
    doing(world(), "the end of the run");
    ledger_.share();
    // Otherwise an epoch's report has covered the last updates, or the next one of a resumed run will.
    if (options_.log_interval > 0 && progress_.batches > 0 && status_ != Status::preempted) {
      ledger_.report_interval();
    }
    reach(Moment::end);
    share_buffers();
    average_.apply();
    team_.finish_engine();
    team_.hooks.on_fit_end(*this);
    if (checkpointer_) {
      checkpointer_->close();
    }
    return summary();
  }

 private:
  void seed(Draw draw, std::int64_t index) { torch_.seed(derive_seed(options_.seed, draw, progress_.epochs, index)); }

  /// The count is exact, so a model that asks for it waits for the last verdict.
  void tell_model_of_updates() const {
    if (team_.set_num_updates) {
      team_.set_num_updates(updates());
    }
  }

  TorchState torch_;
  ModeScope mode_;
  std::unique_ptr<Checkpointer> checkpointer_;
};

}  // namespace etude::detail
