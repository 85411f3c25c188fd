// Shows how far a wait has come.
#pragma once

#include <iostream>
#include <string>

#include "etude/core/detail/stopwatch.hpp"
#include "etude/core/task_progress.hpp"
#include "etude/core/version.hpp"

namespace etude {

/// The options of ProgressBar.
struct ProgressBarOptions {
  /// Where to write. The stream must outlive the bar.
  std::ostream* stream = &std::cerr;
  /// On a terminal, the bar appears once a task has taken so many seconds.
  double delay = 0.5;
  /// Anywhere else, a line is written each time that so many seconds have passed.
  double line_interval = 30;
};

/// A ProgressCallback that draws a bar with the time left, and erases it when the task ends.
class ProgressBar {
 public:
  /// Writes to the standard error.
  ProgressBar() = default;
  /// Throws InputError for a null stream.
  explicit ProgressBar(const ProgressBarOptions& options);

  /// Draws the bar, at most ten times a second.
  void operator()(const TaskProgress& progress);

 private:
  ProgressBarOptions options_;
  std::string task_;
  bool drawn_ = false;
  detail::Stopwatch since_start_;
  detail::Stopwatch since_shown_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/report/detail/progress_bar_impl.hpp"
#endif
