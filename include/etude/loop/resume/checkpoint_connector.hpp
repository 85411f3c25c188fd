// Connects the loop to a checkpoint policy: captures the run's state for a save, and restores that state on a resume.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "etude/loop/datasets.hpp"
#include "etude/loop/guard/module_guard.hpp"
#include "etude/loop/resume/component_state.hpp"
#include "etude/loop/run_view.hpp"
#include "etude/loop/soundness.hpp"

namespace etude::detail {

/// Throws unless the run can choose its weights as the options ask, although the earlier validations are over.
inline void require_same_choice(const FitOptions& options, const TrainerState& stored, bool validation_changed,
                                const SavedState& saved) {
  const RegressionGuard& guard = options.guard;
  const RegressionGuard& before = stored.guard;
  if (is_on(guard) && validation_changed && !stored.initial_weights_kept) {
    ResumeCheck::refuse_resume(saved, "the guard needs the run's starting weights, which the run has not kept");
  }
  if (validation_changed) {
    return;
  }
  if (is_on(guard) &&
      (guard.metric != before.metric || guard.better != before.better || guard.margin < before.margin)) {
    ResumeCheck::refuse_resume(saved, "the guard is new or stricter, and the weights so far were chosen without it");
  }
  if (options.restore_best_weights && !stored.kept && stored.best.value) {
    ResumeCheck::refuse_resume(saved, "restore_best_weights is new, so the checkpoint has no copy of the best weights");
  }
}

struct CheckpointConnector {
  RunFingerprint& fingerprint;
  ComponentState components;
  TrainerState& state;
  CallState& call;
  const Run& run;
  Datasets& data;
  ModuleGuard& guard;
  const OptimizerSchedules& schedules;
  MetricsAggregator& metrics;
  RankZeroLogger& logger;
  const Soundness& soundness;
  std::function<Metrics(const WeightReader&, WeightsSource)> validate_aside;

  /// Collective.
  bool is_sound() {
    metrics.read_pending_step();
    return soundness.fault().empty();
  }

  /// Collective. This rank's part of the state.
  RunState capture() {
    metrics.all_reduce();
    metrics.count_time();
    guard.synchronize(state.lead_rank);
    state.seconds += call.watch.lap();
    RunState saved = components.capture();
    save_trainer_state(state, saved.values);
    saved.values["identity"] = fingerprint;
    guard.save(saved.values);
    return saved;
  }

  /// Collective. Throws InputError if the run cannot go on from this state.
  void restore(const SavedState& saved, bool allow_changed_data) {
    data.restore_order(saved.values().at("identity").at("data").get<Facts>());
    fingerprint.data = data.fingerprint(run.options().seed);
    ResumeCheck check(fingerprint, run.module(), saved, allow_changed_data);
    TrainerState stored = state;
    load_trainer_state(saved.values(), stored);
    require_same_choice(run.options(), stored, check.validation_changed, saved);
    const std::vector<double> rates = state.base_rates;
    const std::optional<Notice> new_rates = ResumeCheck::compare_rates(rates, saved);

    const std::vector<std::string> more_warnings = components.restore(saved);
    guard.all_gather_weights();
    state = std::move(stored);
    state.base_rates = rates;
    guard.load(saved.values());
    if (check.validation_changed) {
      state.valid.reset();
      state.early_stopper = {};
      state.best = {};
      state.best_scores.clear();
      if (state.initial_scores) {
        state.initial_scores->clear();
      }
      schedules.forget_scores(check.warnings);
    }
    if (check.validation_changed || !run.options().restore_best_weights) {
      state.kept.reset();
    } else {
      components.restore_best(saved);
    }
    if (check.data_changed) {
      state.progress.batches = 0;
      state.open = {};
    }
    state.lead_rank = std::min(state.lead_rank, run.world().size() - 1);

    call.branched = saved.is_branch_point();
    call.data_changed = check.data_changed;
    call.resumed = concat("resuming from ", saved.place(), " in epoch ", run.epoch(), ", after ",
                          state.progress.updates, " updates");
    logger.notify({.message = call.resumed});
    if (new_rates) {
      logger.notify(*new_rates);
    }
    for (const auto& warnings : {check.warnings, more_warnings}) {
      for (const std::string& warning : warnings) {
        logger.warn(warning);
      }
    }
  }
};

}  // namespace etude::detail
