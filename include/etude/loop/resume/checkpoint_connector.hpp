// Connects the loop to a checkpoint policy: captures the run's state for a save, and restores that state on a resume.
#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "etude/loop/datasets.hpp"
#include "etude/loop/guard/module_guard.hpp"
#include "etude/loop/resume/component_state.hpp"
#include "etude/loop/run_view.hpp"

namespace etude::detail {

class CheckpointConnector {
 public:
  CheckpointConnector(RunFingerprint& fingerprint, ComponentState components, TrainerState& state, CallState& call,
                      const Run& run, Datasets& data, ModuleGuard& guard, const OptimizerSchedules& schedules,
                      MetricsAggregator& metrics, RankZeroLogger& logger)
      : fingerprint_(fingerprint),
        components_(std::move(components)),
        state_(state),
        call_(call),
        run_(run),
        data_(data),
        guard_(guard),
        schedules_(schedules),
        metrics_(metrics),
        logger_(logger) {}

  /// Collective. This rank's part of the state.
  RunState capture() {
    metrics_.all_reduce();
    metrics_.count_time();
    guard_.synchronize(state_.lead_rank);
    state_.seconds += call_.watch.lap();
    RunState saved = components_.capture();
    save_trainer_state(state_, saved.values);
    saved.values["identity"] = fingerprint_;
    guard_.save(saved.values);
    return saved;
  }

  /// Collective. Throws InputError if the run cannot go on from this state.
  void restore(const SavedState& saved, bool allow_changed_data) {
    data_.restore_order(saved.values().at("identity").at("data").get<Facts>());
    fingerprint_.data = data_.fingerprint(run_.options().seed);
    ResumeCheck check(fingerprint_, run_.module(), saved, allow_changed_data);
    check.compare_rates(state_.base_rates, saved);

    const std::vector<std::string> more_warnings = components_.restore(saved);
    guard_.all_gather_weights();
    load_trainer_state(saved.values(), state_);
    guard_.load(saved.values());
    if (check.validation_changed) {
      state_.valid.reset();
      state_.early_stopper = {};
      state_.best = {};
      schedules_.forget_scores(check.warnings);
    }
    state_.progress.batches = check.data_changed ? 0 : state_.progress.batches;
    state_.lead_rank = std::min(state_.lead_rank, run_.world().size() - 1);

    call_.branched = saved.is_branch_point();
    call_.data_changed = check.data_changed;
    call_.resumed = concat("resuming from ", saved.place(), " in epoch ", run_.epoch(), ", after ",
                           state_.progress.updates, " updates");
    logger_.notify({.message = call_.resumed});
    for (const auto& warnings : {check.warnings, more_warnings}) {
      for (const std::string& warning : warnings) {
        logger_.warn(warning);
      }
    }
  }

 private:
  RunFingerprint& fingerprint_;
  ComponentState components_;
  TrainerState& state_;
  CallState& call_;
  const Run& run_;
  Datasets& data_;
  ModuleGuard& guard_;
  const OptimizerSchedules& schedules_;
  MetricsAggregator& metrics_;
  RankZeroLogger& logger_;
};

}  // namespace etude::detail
