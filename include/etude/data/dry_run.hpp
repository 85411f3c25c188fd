// Walks an epoch's data without a model.
#pragma once

#include <map>
#include <set>

#include "etude/core/batch_note.hpp"
#include "etude/core/stopwatch.hpp"

namespace etude {

/// What `dry_run` has found. The frames are those that the batches report.
struct DryRun {
  std::int64_t batches = 0;
  std::int64_t utterances = 0;
  std::int64_t frames = 0;
  std::int64_t padded_frames = 0;
  /// How many shapes the batches' first tensors have.
  std::int64_t shapes = 0;
  /// What the filters and the sampler have left out, and what could not be read.
  std::vector<Reject> rejects{};
  std::vector<Reject> unreadable{};
  /// How long the walk took.
  double seconds = 0;

  /// With frames of 10 ms.
  double hours() const { return static_cast<double>(frames) / 360000; }
  double padding() const { return detail::padding_share(frames, padded_frames); }
};

/// Builds every batch of the first epoch of a Loader or a SlicedLoader.
template <class Source>
DryRun dry_run(const Source& loader, std::uint64_t seed = 0) {
  const detail::Stopwatch watch;
  loader.set_seed(seed);
  loader.set_epoch(0);
  DryRun found{.rejects = loader.rejects()};
  std::set<std::vector<std::int64_t>> shapes;
  for (auto stream = loader.stream(); const auto loaded = stream.next_loaded();) {
    found.unreadable.insert(found.unreadable.end(), loaded->unreadable.begin(), loaded->unreadable.end());
    if (loaded->batch) {
      const detail::BatchNote note = detail::note_of(*loaded->batch, found.batches++);
      found.utterances += note.utterances.value_or(0);
      found.frames += note.frames;
      found.padded_frames += note.padded_frames;
      note.shapes.empty() ? void() : void(shapes.insert(note.shapes.front()));
    }
  }
  found.shapes = std::ssize(shapes);
  found.seconds = watch.seconds();
  return found;
}

/// A few lines for a person to read.
inline std::string to_string(const DryRun& found) {
  using detail::concat;
  std::string text = concat(std::setprecision(4), found.utterances, " utterances, ", found.hours(), " hours, ",
                            found.batches, " batches of ", found.shapes, " shapes, ", std::setprecision(3),
                            100 * found.padding(), "% padding, ", found.rejects.size(), " rejected, ",
                            found.unreadable.size(), " unreadable; loaded in ", found.seconds, " s\n");
  for (const auto& [reason, keys] : detail::keys_by_reason(found.rejects)) {
    text += concat("  ", keys.size(), " ", reason, ": ", detail::list_of(keys, 5), "\n");
  }
  for (const Reject& reject : found.unreadable) {
    text += concat("  ", reject.key, " is unreadable: ", reject.reason, "\n");
  }
  return text;
}

}  // namespace etude
