// The account of a run: its counters and running means, kept up as verdicts arrive.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/device.hpp"
#include "etude/core/meter.hpp"
#include "etude/core/run.hpp"
#include "etude/cuda/memory.hpp"
#include "etude/loop/hunger.hpp"
#include "etude/loop/packing.hpp"
#include "etude/loop/phase_clock.hpp"
#include "etude/loop/running_average.hpp"
#include "etude/loop/stop_rules.hpp"
#include "etude/loop/team.hpp"
#include "etude/loop/verdict.hpp"

namespace etude::detail {

/// At most one update is unsettled: queued on the device, with its verdict unread. A callback may settle it on one rank
/// alone, so its sums and its batches reach the other ranks later, when they are shared.
class Ledger {
 public:
  Ledger(Team& team, const FitOptions& options, PhaseClock& clock, WeightAverage& average)
      : team_(team), options_(options), clock_(clock), average_(average) {}

  /// Call when shared.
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
    visit("passed_over", passed_over_);
    visit("unreadable", team_.unreadable.keys);
  }

  Progress& progress() { return progress_; }
  const Update& last_update() const { return last_; }
  /// For each of several optimizers, the updates that were another's; empty until there has been one.
  const std::vector<std::int64_t>& passed_over() const { return passed_over_; }
  double running_loss() const { return epoch_.loss(); }
  /// The number that the next update will have, if the last was applied.
  std::int64_t attempt() const { return progress_.updates + (unsettled_ ? 2 : 1); }
  double rate() const { return rates_.empty() ? 0 : rates_.front(); }

  void post(std::unique_ptr<Verdict> verdict, std::vector<double> rates) {
    unsettled_ = std::move(verdict);
    rates_ = std::move(rates);
    last_epoch_ = progress_.epochs + 1;
    // Any skip in a row may be the one at the loss scale's floor, but that is not worth a wait for the device.
    const bool may_be_last = streak_.length + 1 >= options_.max_skipped_in_a_row ||
                             progress_.updates + 1 == options_.max_update ||
                             (streak_.length > 0 && !is_asynchronous(team_.world.device()));
    if (may_be_last) {
      settle();
    }
  }

  /// Reads the outstanding verdict, if there is one.
  void settle() {
    if (!unsettled_) {
      return;
    }
    const TraceSpan span("etude::verdict");
    const std::unique_ptr<Verdict> verdict = std::move(unsettled_);
    verdict->tally().wait(team_.world);
    const bool applied = verdict->applied();
    const auto keep = [&](const std::string& name, const BatchNote& note) {
      if (applied && warned_.insert(name).second) {
        team_.mail.tell({.kind = NoticeKind::warning,
                         .message = concat("the stat '", name, "' is not finite for ", note.describe(),
                                           "; such values are left out of its training means"),
                         .keys = note.keys});
      }
      return false;
    };
    loss_scale_ = verdict->loss_scale();
    last_ = {.applied = applied,
             .loss = verdict->loss(),
             .grad_norm = verdict->grad_norm(),
             .rate = rate(),
             .loss_scale = loss_scale_.value_or(1)};
    book_time();
    if (applied) {
      average_.observe(++progress_.updates);  // the next step is not queued before this verdict is read
      streak_ = {};
      count_turn(verdict->optim_idx);
      add({.grad_norm = {.sum = last_.grad_norm, .weight = 1}});
      enter({.meter = verdict->tally().sum(keep), .unreadable = verdict->tally().unreadable()});
    } else {
      record_skip(*verdict);
    }
  }

  /// This rank's part of the updates before the last, which every rank has settled.
  nlohmann::json take_unshared() {
    return take(unsettled_ || unshared_.empty() ? unshared_.size() : unshared_.size() - 1);
  }

  /// Takes every rank's part.
  void absorb(const std::vector<nlohmann::json>& all) {
    for (std::size_t update = 0; update < all.front().size(); ++update) {
      std::vector<Share> shares(all.size());
      for (std::size_t rank = 0; rank < all.size(); ++rank) {
        unpack(all[rank].at(update), shares[rank]);
      }
      merge(shares);
    }
  }

  /// Brings the account up to date on all ranks, which call this together.
  void share() {
    settle();
    if (!unshared_.empty()) {
      absorb(team_.mail.gather(Topic::ledger, take(unshared_.size())));
    }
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
  void book_time() {
    const Meter spent{.timing = clock_.take(), .seconds = watch_.lap()};
    add(spent);
    if (const auto warning = hunger_.observe(spent.timing, spent.seconds)) {
      team_.mail.tell(*warning);
    }
  }
  /// Leaves the time since `book_time` out.
  void skip_time() { watch_.lap(); }

  /// Reports the updates since the last such report, if there were any.
  void report_interval() {
    share();
    if (interval_.grad_norm.weight > 0) {
      team_.mail.publish(report(std::exchange(interval_, {}), Span::train));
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
  /// One rank's part of one update: its sums, or, if it was skipped, why, and this rank's batches.
  struct Share {
    std::optional<Meter> meter{};
    std::string skipped{};
    std::string batches{};
    std::vector<std::string> keys{};
    std::vector<Reject> unreadable{};

    void fields(const auto& visit) {
      visit("m", meter);
      visit("s", skipped);
      visit("b", batches);
      visit("k", keys);
      visit("u", unreadable);
    }
  };

  void count_turn(std::int64_t optim_idx) {
    if (optim_idx != kAllOptimizers) {
      passed_over_.resize(team_.roster.size());
      std::ranges::for_each(passed_over_, [](std::int64_t& count) { ++count; });
      --passed_over_[optim_idx];
    }
  }

  void enter(Share share) {
    team_.world.size() == 1 ? merge({std::move(share)}) : unshared_.push_back(std::move(share));
  }

  nlohmann::json take(std::size_t count) {
    nlohmann::json taken;
    for (; count > 0; --count, unshared_.pop_front()) {
      taken.push_back(pack(unshared_.front()));
    }
    return taken;
  }

  void merge(const std::vector<Share>& shares) {
    Notice notice{.kind = NoticeKind::skipped, .message = shares.front().skipped};
    for (std::size_t rank = 0; rank < shares.size(); ++rank) {
      team_.unreadable.add(team_.mail, shares[rank].unreadable);
      if (const Share& share = shares[rank]; share.meter) {
        progress_.utterances += share.meter->utterances;
        add(*share.meter);
      } else if (!share.batches.empty()) {
        notice.message += concat(shares.size() > 1 ? concat("; rank ", rank, ": ") : ", ", share.batches);
        notice.keys.insert(notice.keys.end(), share.keys.begin(), share.keys.end());
      }
    }
    if (!shares.front().meter) {
      team_.mail.announce(notice);
    }
  }

  void add(const Meter& meter) {
    interval_.add(meter);
    epoch_.add(meter);
  }

  Report report(const Meter& meter, Span span) const {
    Report report = stamped(meter.report(span));
    report.rates = rates_;
    report.loss_scale = loss_scale_;
    report.gpu_memory = gpu_memory(team_.world.device());
    return report;
  }

  void record_skip(const Verdict& verdict) {
    ++progress_.skipped_updates;
    const std::string why = concat(verdict.reason(team_.engine->parameters()),
                                   loss_scale_ ? concat(" at loss scale ", *loss_scale_) : "", "; epoch ", last_epoch_);
    enter({.skipped = concat("skipped update ", progress_.updates + 1, ": ", why),
           .batches = verdict.tally().describe(),
           .keys = verdict.tally().keys(),
           .unreadable = verdict.tally().unreadable()});
    streak_.add(verdict.overflowed() ? loss_scale_ : std::nullopt, team_.precision.min_loss_scale);
    streak_.enforce(options_.max_skipped_in_a_row, why + ", " + verdict.tally().describe());
  }

  Team& team_;
  const FitOptions& options_;
  PhaseClock& clock_;
  WeightAverage& average_;
  Stopwatch watch_;
  Hunger hunger_;
  std::unique_ptr<Verdict> unsettled_;
  std::deque<Share> unshared_;
  std::set<std::string> warned_;

  Progress progress_;
  Update last_;
  std::int64_t last_epoch_ = 1;  // that of the last update
  std::vector<double> rates_;
  std::vector<std::int64_t> passed_over_;
  std::optional<double> loss_scale_;
  SkipStreak streak_;
  Meter interval_;
  Meter epoch_;
};

}  // namespace etude::detail
