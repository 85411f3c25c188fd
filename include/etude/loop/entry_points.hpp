// The functions that Trainer calls once it has erased its types.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "etude/loop/run_scope.hpp"
#include "etude/loop/steps/control.hpp"
#include "etude/loop/steps/epoch.hpp"
#include "etude/loop/steps/fit.hpp"
#include "etude/loop/steps/update.hpp"

namespace etude::detail {

ETUDE_INLINE Summary fit(Components& components, const DataSource& train, const std::vector<DataSource>& valid,
                         const FitOptions& options) {
  const RunScope scope(options.own_generator ? std::optional(options.seed) : std::nullopt);
  CollectiveCall call(components);
  return call.run([&] {
    TrainingLoop loop(components, call, train, valid, options);
    try {
      return loop.run();
    } catch (...) {
      loop.restore_best_after_failure();
      throw;
    }
  });
}

ETUDE_INLINE std::optional<Report> validate(Components components, const std::vector<DataSource>& valid) {
  require_option(!valid.empty(), "the list of validation sets", "empty", "one or more");
  const RunScope scope(/*seed=*/0);
  CollectiveCall call(components);
  return call.run([&] {
    const std::vector<DatasetInfo> infos = all_gather_info(valid, Communicator(components.world));
    std::set<std::string> keys;
    const UnreadableUtterances unreadable(/*limit=*/0, keys, call.logger());
    for (const DatasetInfo& info : infos) {
      unreadable.add_known(info.unreadable);
      call.logger().notify_all(notices_of(info));
    }
    start_validation(components, call);
    SeedWatch seed_watch;
    const std::vector<Report> reports = evaluate_sets(components, valid, infos, call.logger(), unreadable, /*seed=*/0);
    seed_watch.check(call.logger());
    call.finish_strategy();
    for (const Report& report : reports) {
      call.logger().report(report);
    }
    return reports.empty() ? std::nullopt : std::optional(combined_report(reports));
  });
}

ETUDE_INLINE bool run_validation(Validator& validator, bool scheduled, bool may_stop) {
  return validator.run(scheduled, may_stop);
}

ETUDE_INLINE std::optional<Metrics> run_validation_aside(Validator& validator, const WeightReader& read,
                                                         WeightsSource source) {
  return validator.run_aside(read, source);
}

ETUDE_INLINE StateAccess state_access_of(CheckpointConnector& connector) {
  return {.capture = [&connector] { return connector.capture(); },
          .restore = [&connector](const SavedState& saved,
                                  bool allow_changed_data) { connector.restore(saved, allow_changed_data); },
          .is_sound = [&connector] { return connector.is_sound(); },
          .validate =
              [&connector](const WeightReader& read) { return connector.validate_aside(read, WeightsSource::average); },
          .initial_scores = [&connector] { return connector.state.initial_scores.value_or(Metrics{}); },
          .validate_initial =
              [&connector](const WeightReader& read) { return connector.validate_aside(read, WeightsSource::initial); },
          .passes_guard =
              [&connector](const Metrics& scores) {
                return passes(connector.run.options().guard, scores, connector.state.initial_scores);
              }};
}

}  // namespace etude::detail
