// The account of a run: its counters and running means, kept up as verdicts arrive.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/run.hpp"
#include "etude/cuda/memory.hpp"
#include "etude/loop/parts.hpp"
#include "etude/loop/phase_clock.hpp"
#include "etude/loop/running_average.hpp"
#include "etude/loop/stop_rules.hpp"
#include "etude/loop/verdict.hpp"
#include "etude/report/meter.hpp"

namespace etude::detail {

/// At most one update is unsettled: queued on the device, with its verdict unread.
class Ledger {
 public:
  Ledger(const Parts& parts, const FitOptions& options, const NamedTensors& parameters, PhaseClock& clock,
         WeightAverage& average)
      : parts_(parts), options_(options), parameters_(parameters), clock_(clock), average_(average) {}

  /// Call when settled.
  void fields(const auto& visit) {
    visit("progress", progress_);
    visit("last_update", last_);
    visit("last_epoch", last_epoch_);
    visit("rates", rates_);
    visit("loss_scale", loss_scale_);
    visit("skipped_in_a_row", streak_);
    visit("interval", interval_);
    visit("epoch", epoch_);
    visit("warned", warned_);
  }

  Progress& progress() { return progress_; }
  const Update& last_update() const { return last_; }
  double running_loss() const { return epoch_.loss(); }
  double rate() const { return rates_.empty() ? 0 : rates_.front(); }

  void post(std::unique_ptr<Verdict> verdict, std::vector<double> rates) {
    unsettled_ = std::move(verdict);
    rates_ = std::move(rates);
    last_epoch_ = progress_.epochs + 1;
    // The end of the run may hang on this verdict.
    if (streak_.length > 0 || options_.max_skipped_in_a_row == 1 || progress_.updates + 1 == options_.max_update) {
      settle();
    }
  }

  /// Reads the outstanding verdict, if there is one.
  void settle() {
    if (!unsettled_) {
      return;
    }
    const std::unique_ptr<Verdict> verdict = std::move(unsettled_);
    verdict->tally().numbers().wait();
    const bool applied = verdict->applied();
    Meter meter = verdict->tally().sum([&](const std::string& name, const BatchNote& note) {
      if (applied && warned_.insert(name).second) {
        parts_.hooks.on_notice({.kind = NoticeKind::warning,
                                .message = concat("the stat '", name, "' is not finite for ", note.describe(),
                                                  "; such values are left out of its training means"),
                                .keys = note.keys});
      }
      return !applied;
    });
    loss_scale_ = verdict->loss_scale();
    last_ = {.applied = applied,
             .loss = meter.loss(),
             .grad_norm = verdict->grad_norm(),
             .rate = rate(),
             .loss_scale = loss_scale_.value_or(1)};
    if (applied) {
      average_.observe(++progress_.updates);  // the next step is not queued before this verdict is read
      progress_.utterances += meter.utterances;
      streak_ = {};
      meter.grad_norm = {.sum = last_.grad_norm, .weight = 1};
      add(meter);
    } else {
      record_skip(*verdict);
    }
    book_time();
  }

  bool every(std::int64_t interval) {
    if (interval <= 0 || (unsettled_ && (progress_.updates + 1) % interval != 0)) {
      return false;
    }
    settle();
    return last_.applied && progress_.updates % interval == 0;
  }

  /// Whether `max_update` has been reached. `post` has settled any update that could reach it.
  bool reached_limit() const { return options_.max_update > 0 && progress_.updates >= options_.max_update; }

  /// Books the time since the last call as training time.
  void book_time() { add({.timing = clock_.take(), .seconds = watch_.lap()}); }
  /// Leaves the time since `book_time` out.
  void skip_time() { watch_.lap(); }

  /// Reports the updates since the last such report, if there were any.
  void report_interval() {
    settle();
    if (interval_.grad_norm.weight > 0) {
      parts_.hooks.on_report(report(std::exchange(interval_, {}), Span::train));
    }
  }

  void begin_epoch() { epoch_ = {}; }

  Report epoch_report() {
    settle();
    return report(epoch_, Span::epoch);
  }

  /// Adds the run's position to a report.
  Report stamped(Report report) const {
    report.epoch = last_epoch_;
    report.updates = progress_.updates;
    report.skipped_updates = progress_.skipped_updates;
    return report;
  }

 private:
  void add(const Meter& meter) {
    interval_.add(meter);
    epoch_.add(meter);
  }

  Report report(const Meter& meter, Span span) const {
    Report report = stamped(meter.report(span));
    report.rates = rates_;
    report.loss_scale = loss_scale_;
    report.gpu_memory = gpu_memory(parts_.world.device());
    return report;
  }

  void record_skip(const Verdict& verdict) {
    ++progress_.skipped_updates;
    const std::string why =
        concat(verdict.reason(parameters_), loss_scale_ ? concat(" at loss scale ", *loss_scale_) : "", "; epoch ",
               progress_.epochs + 1, ", ", verdict.tally().describe());
    parts_.hooks.on_notice({.kind = NoticeKind::skipped,
                            .message = concat("skipped update ", progress_.updates + 1, ": ", why),
                            .keys = verdict.tally().keys()});
    streak_.add(verdict.overflowed() ? loss_scale_ : std::nullopt, parts_.precision.min_loss_scale);
    streak_.enforce(options_.max_skipped_in_a_row, why);
  }

  const Parts& parts_;
  const FitOptions& options_;
  const NamedTensors& parameters_;
  PhaseClock& clock_;
  WeightAverage& average_;
  Stopwatch watch_;
  std::unique_ptr<Verdict> unsettled_;
  std::set<std::string> warned_;

  Progress progress_;
  Update last_;
  std::int64_t last_epoch_ = 1;  // that of the last update
  std::vector<double> rates_;
  std::optional<double> loss_scale_;
  SkipStreak streak_;
  Meter interval_;
  Meter epoch_;
};

}  // namespace etude::detail
