// Keeps a run's weights-only files in step with its checkpoints.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "etude/checkpoint/detail/export.hpp"
#include "etude/checkpoint/detail/history.hpp"
#include "etude/checkpoint/detail/notice_queue.hpp"
#include "etude/checkpoint/detail/run_files.hpp"
#include "etude/checkpoint/detail/store.hpp"

namespace etude::detail {

class Exporter {
 public:
  Exporter(const CheckpointOptions& options, NoticeQueue& notices)
      : options_(options), store_(options.dir), notices_(notices) {}

  /// Writes the latest weights, the best if they have changed, and the average if it is wanted.
  void export_all(const RunHistory& history, bool average) {
    const std::vector<UsedWeights> latest{UsedWeights(store_.path_of(history.ranking.entries.back().name))};
    export_weights(options_.dir / "model.pt", latest, options_.export_excludes);

    const std::vector<std::string> ranked = history.ranking.best(options_.criteria.front(), options_.keep_best);
    if (!ranked.empty() && ranked.front() != exported_best_) {
      if (const std::vector<UsedWeights> best = open_whole(ranked, 1); !best.empty()) {
        export_weights(options_.dir / "model.pt.best", best, options_.export_excludes);
      }
      exported_best_ = ranked.front();
    }
    if (average) {
      export_average(open_whole(ranked, options_.average_best));
    }
  }

 private:
  void export_average(const std::vector<UsedWeights>& sources) {
    if (sources.empty()) {
      notices_.warn("no checkpoint has been ranked, so there is no average to export");
      return;
    }
    const std::string name = concat("model.pt.avg", sources.size());
    const std::vector<std::string> others = files_in(options_.dir, is_ranked_export);
    if (std::ranges::find(others, name) != others.end() && !is_own_export(options_.dir / name)) {
      notices_.warn(concat(name, " was there already, and is now ", set_aside_exports(options_.dir, {name}).front()));
    }
    export_weights(options_.dir / name, sources, options_.export_excludes);
    for (const std::string& other : others) {
      const std::optional<std::int64_t> count = count_of_average(other);
      if (count && other != name && is_own_export(options_.dir / other)) {
        remove_path(options_.dir / other);
        if (count > std::ssize(sources)) {  // one of fewer was only made while there were no more
          notices_.warn(concat("removed ", other, ", which is out of date: ", name, " takes its place"));
        }
      }
    }
    if (std::ssize(sources) < options_.average_best) {
      notices_.tell(concat("wrote ", name, ": the run is set to average its ", options_.average_best,
                           " best checkpoints, and has only ", sources.size(), " with a validation score"));
    }
  }

  /// The first `count` of the named checkpoints whose weights are undamaged.
  std::vector<UsedWeights> open_whole(const std::vector<std::string>& names, std::int64_t count) {
    std::vector<UsedWeights> sources;
    for (auto name = names.begin(); name != names.end() && std::ssize(sources) < count; ++name) {
      try {
        sources.emplace_back(store_.path_of(*name));
      } catch (const Damaged& damage) {
        notices_.warn(concat("left ", *name, " out of the exported weights: ", damage.what()));
      }
    }
    return sources;
  }

  const CheckpointOptions& options_;
  Store store_;
  NoticeQueue& notices_;
  std::string exported_best_;
};

}  // namespace etude::detail
