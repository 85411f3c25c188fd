// The functions that Trainer calls once it has erased its types.
#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/loop/training_loop.hpp"

namespace etude::detail {

ETUDE_INLINE Summary fit(Components components, const DataSource& train, const std::vector<DataSource>& valid,
                         const FitOptions& options) {
  CollectiveCall call(components.world, components.hooks);
  return call.run([&] { return TrainingLoop(components, call, train, valid, options).run(); });
}

ETUDE_INLINE Report validate(Components components, const std::vector<DataSource>& valid) {
  require_option(!valid.empty(), "the list of validation sets", "empty", "one or more");
  CollectiveCall call(components.world, components.hooks);
  return call.run([&] {
    const std::vector<DatasetInfo> infos = all_gather_info(valid, Communicator(components.world));
    std::set<std::string> keys;
    const UnreadableUtterances unreadable(/*limit=*/0, keys, call.logger());
    for (const DatasetInfo& info : infos) {
      unreadable.add_known(info.unreadable);
      for (const Notice& notice : notices_of(info)) {
        call.logger().notify(notice);
      }
    }
    start_validation(components, call);
    std::vector<Report> reports;
    for (std::size_t set = 0; set < valid.size(); ++set) {
      Evaluator evaluator(components.module, components.precision, components.world, call.logger(), unreadable,
                          /*seed=*/0);
      reports.push_back(evaluator.run(valid[set], infos[set], components.hooks.on_progress));
    }
    call.finish_strategy();
    for (const Report& report : reports) {
      call.logger().report(report);
    }
    return combined_report(reports);
  });
}

ETUDE_INLINE StateAccess state_access_of(TrainingLoop& loop) {
  return {.capture = [&loop] { return loop.capture_state(); },
          .restore = [&loop](const SavedState& saved,
                             bool allow_changed_data) { loop.restore_state(saved, allow_changed_data); }};
}

}  // namespace etude::detail
