// Walks an epoch's data without a model.
#pragma once

#include <algorithm>
#include <iomanip>
#include <iterator>
#include <optional>
#include <set>

#include "etude/core/detail/amounts.hpp"
#include "etude/core/detail/batch_info.hpp"
#include "etude/core/detail/stopwatch.hpp"
#include "etude/core/run_plan.hpp"
#include "etude/core/task_progress.hpp"

namespace etude {

/// What `dry_run` has found. The frames are those that the batches report.
struct DryRun {
  /// The batches that could be built.
  std::int64_t batches = 0;
  /// The utterances in those batches.
  std::int64_t utterances = 0;
  /// Their frames.
  std::int64_t frames = 0;
  /// Their frames with the padding.
  std::int64_t padded_frames = 0;
  /// How many shapes the batches' first tensors have.
  std::int64_t shapes = 0;
  /// The utterances that the filters and the sampler have left out.
  std::vector<Reject> rejects{};
  /// The utterances that could not be read.
  std::vector<Reject> unreadable{};
  /// How long the walk took.
  double seconds = 0;
  /// The mean length of an utterance in hours, if the source knows it. A model's frames need not be 10 ms.
  std::optional<double> mean_hours{};

  /// The hours of speech; without `mean_hours`, with frames of 10 ms.
  double hours() const {
    return mean_hours ? *mean_hours * static_cast<double>(utterances) : static_cast<double>(frames) / 360000;
  }
  /// The share of the padded frames that is padding.
  double padding() const { return detail::padding_share(frames, padded_frames); }
};

/// Builds every batch of the first epoch of a Loader or a SlicedLoader.
template <class Source>
DryRun dry_run(const Source& loader, std::uint64_t seed = 0, const ProgressCallback& on_progress = {}) {
  const detail::Stopwatch watch;
  loader.set_seed(seed);
  loader.set_epoch(0);
  DryRun found{.rejects = loader.rejects()};
  if constexpr (requires { loader.unreadable(); }) {
    found.unreadable = loader.unreadable();
  }
  if constexpr (requires { loader.data_size(); }) {
    if (const DataSize size = loader.data_size(); size.hours && size.utterances > 0) {
      found.mean_hours = *size.hours / static_cast<double>(*size.utterances);
    }
  }
  std::set<std::string> known;
  std::ranges::transform(found.unreadable, std::inserter(known, known.end()), &Reject::key);
  std::int64_t batches = 0;
  if constexpr (requires { loader.size_if_known(); }) {
    batches = loader.size_if_known().value_or(0);
  } else if constexpr (requires { loader.size(); }) {
    batches = static_cast<std::int64_t>(loader.size());
  }
  ProgressTask task(on_progress, "reading the data", "batches");
  std::set<std::vector<std::int64_t>> shapes;
  for (auto stream = loader.stream(); const auto loaded = stream.next_loaded();) {
    std::ranges::copy_if(loaded->unreadable, std::back_inserter(found.unreadable),
                         [&](const Reject& reject) { return !known.contains(reject.key); });
    task.advance(1, batches);
    if (loaded->batch) {
      const detail::BatchInfo info = detail::info_of(*loaded->batch);
      ++found.batches;
      found.utterances += info.utterances.value_or(0);
      found.frames += info.frames;
      found.padded_frames += info.padded_frames;
      if (!info.shapes.empty()) {
        shapes.insert(info.shapes.front());
      }
    }
  }
  found.shapes = std::ssize(shapes);
  found.seconds = watch.seconds();
  return found;
}

/// A few lines for a person to read.
inline std::string to_string(const DryRun& found) {
  using detail::concat;
  using detail::count_in_words;
  std::string text =
      concat(count_in_words(found.utterances, "utterance"), ", ", detail::duration_in_words(found.hours()), ", ",
             count_in_words(found.batches, "batch"), " of ", count_in_words(found.shapes, "shape"), ", ",
             std::setprecision(3), 100 * found.padding(), "% padding, ", detail::count_of(found.rejects), " rejected, ",
             found.unreadable.size(), " unreadable; loaded in ", found.seconds, " s\n");
  for (const auto& [reason, group] : detail::group_by_reason(found.rejects)) {
    text += concat("  ", group.count, " ", reason, ": ", group.listed(), "\n");
  }
  for (const Reject& reject : found.unreadable) {
    text += concat("  ", reject.key, " is unreadable: ", reject.reason, "\n");
  }
  return text;
}

}  // namespace etude
