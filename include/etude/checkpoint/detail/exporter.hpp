// Keeps a run's weights-only files in step with its checkpoints, from which those files can always be made again.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "etude/checkpoint/detail/history.hpp"
#include "etude/checkpoint/detail/notice_queue.hpp"
#include "etude/checkpoint/detail/recommendation.hpp"
#include "etude/checkpoint/detail/run_files.hpp"
#include "etude/checkpoint/detail/store.hpp"
#include "etude/checkpoint/detail/used_weights.hpp"
#include "etude/formats/detail/pt_writer.hpp"

namespace etude::detail {

/// The mean of one tensor over the checkpoints, summed in fp64. A counter, mask or table of integers has no meaningful
/// mean, so it comes from the first, as does a buffer that forward has resized between saves.
inline at::Tensor mean_of(const std::vector<UsedWeights>& sources, const std::string& name) {
  at::Tensor first = sources.front().read(name);
  if (sources.size() == 1 || !(first.is_floating_point() || first.is_complex())) {
    return first;
  }
  const at::Tensor sum = first.to(first.is_complex() ? at::kComplexDouble : at::kDouble, false, /*copy=*/true);
  for (auto source = sources.begin() + 1; source != sources.end(); ++source) {
    const at::Tensor next = source->read(name);
    if (next.sizes() != first.sizes()) {
      return first;
    }
    sum.add_(next);
  }
  return sum.div_(std::ssize(sources)).to(first.dtype());
}

inline std::string export_mark(const std::filesystem::path& path) { return "etude/" + path.filename().string(); }

/// Whether `export_weights` wrote this file under this name, as opposed to a user.
inline bool is_own_export(const std::filesystem::path& path) { return has_mark(path, export_mark(path)); }

/// Writes the mean of the sources, holding one tensor of one source at a time.
inline void export_weights(const std::filesystem::path& path, const std::vector<UsedWeights>& sources,
                           const std::vector<std::string>& excludes, const std::string& mark = "") {
  replace_file(path, [&](const File& file) {
    PtWriter writer(file);
    for (const auto& entry : sources.front().names()) {
      if (!any_matches(excludes, entry.first)) {
        writer.add(entry.first, entry.second, [&] { return mean_of(sources, entry.first); });
      }
    }
    writer.mark(mark.empty() ? export_mark(path) : mark);
    writer.finish();
  });
}

class Exporter {
 public:
  Exporter(const CheckpointOptions& options, NoticeQueue& notices)
      : options_(options), store_(options.dir), notices_(notices) {}

  /// Writes the pretrained weights, from the folder that has their shards.
  void export_initial(const std::filesystem::path& folder, const InitialWeights& initial) const {
    export_weights(options_.dir / kInitialWeights, {UsedWeights(folder)}, options_.export_excludes, initial.mark);
  }

  /// Writes the latest weights, the best if they have changed, and the average if it is wanted. The average is not
  /// recommended before it has been validated.
  void export_all(const RunHistory& history, bool average) {
    const std::vector<UsedWeights> latest{UsedWeights(store_.path_of(history.ranking.entries.back().name))};
    export_weights(options_.dir / kLatestWeights, latest, options_.export_excludes);
    const std::vector<std::string> ranked =
        history.ranking.best(history.ranking.leading(options_.criteria), options_.keep_best);
    if (ranked.empty()) {
      best_scores_.reset();
    } else if (std::error_code code;
               ranked.front() != exported_best_ || !std::filesystem::exists(options_.dir / kBestWeights, code)) {
      best_scores_.reset();
      if (const std::vector<UsedWeights> best = open_whole(ranked, 1); !best.empty()) {
        export_weights(options_.dir / kBestWeights, best, options_.export_excludes);
        best_scores_ = history.ranking.scores_of(std::filesystem::path(best.front().checkpoint().place()).filename());
      }
      exported_best_ = ranked.front();
    }
    recommendation(history).publish(options_.dir);
    average_.clear();
    if (average) {
      export_average(open_whole(ranked, options_.average_best));
    }
  }

  /// After `export_all`: the pretrained weights, and the best checkpoint's or else the latest, as far as they may
  /// be chosen.
  Recommendation recommendation(const RunHistory& history) const {
    const Criterion criterion = history.ranking.leading(options_.criteria);
    Recommendation choice({criterion, history.ranking.ties_by_loss});
    if (std::error_code code; score_in(history.initial.scores, criterion.metric) &&
                              std::filesystem::exists(options_.dir / kInitialWeights, code)) {
      choice.add(kInitialWeights, history.initial.scores);
    }
    if (best_scores_) {
      choice.add(kBestWeights, *best_scores_);
    } else if (const Retention::Entry& latest = history.ranking.entries.back(); latest.may_be_chosen()) {
      choice.add(kLatestWeights, latest.scores);
    }
    return choice;
  }

  /// The file that the last `export_all` has averaged several checkpoints into; otherwise empty.
  const std::string& average() const { return average_; }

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
    average_ = sources.size() > 1 ? name : "";
    for (const std::string& other : others) {
      const std::optional<std::int64_t> count = count_of_average(other);
      if (count && other != name && is_own_export(options_.dir / other)) {
        remove_path(options_.dir / other);
        if (count > std::ssize(sources)) {  // an average of fewer was made only while the run had no more checkpoints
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
  std::optional<Metrics> best_scores_;  // of the checkpoint in model.pt.best
  std::string average_;
};

}  // namespace etude::detail
