// A Chrome trace of chosen updates.
#pragma once

#include <filesystem>

#include "etude/core/run.hpp"
#include "etude/formats/files.hpp"

namespace etude {

/// The options of Profiler.
struct ProfilerOptions {
  /// With several ranks, each writes its own file, such as trace.rank1.json.
  std::filesystem::path path = "trace.json";
  /// The first update to trace. A run that resumes past this update traces nothing.
  std::int64_t first_update = 10;
  /// The number of updates to trace; 0 turns the profiler off.
  std::int64_t updates = 3;
  /// Note the shapes of each operator's inputs.
  bool record_shapes = false;
};

/// A callback that traces the operators, the GPU's kernels and the loop's phases, for Perfetto or chrome://tracing.
class Profiler {
 public:
  Profiler() = default;
  /// Throws InputError for an option that is out of range.
  explicit Profiler(ProfilerOptions options);

  /// Decides whether the updates to trace are still to come.
  void on_fit_begin(const Run& run) { pending_ = options_.updates > 0 && run.updates() < options_.first_update; }

  /// Starts the trace, or ends and writes the trace, at the chosen updates.
  void on_update_begin(Run& run);
  /// Writes a trace that is still open.
  void on_fit_end(Run& run);
  /// Drops a trace that is still open.
  void on_fit_failure(const std::exception_ptr& /*failure*/);

 private:
  void start(const Run& run);
  void write(Run& run);

  ProfilerOptions options_;
  bool pending_ = false;
  std::int64_t left_ = 0;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/report/detail/profiler_impl.hpp"
#endif
