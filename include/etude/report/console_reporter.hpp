// Shows a run on the console: a progress bar on a terminal, plain lines anywhere else.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/detail/stopwatch.hpp"
#include "etude/core/run.hpp"
#include "etude/core/run_plan.hpp"
#include "etude/report/progress_bar.hpp"

namespace etude {

/// The options of ConsoleReporter.
struct ConsoleOptions {
  /// Where to write. The stream must outlive the trainer.
  std::ostream* stream = &std::cout;
  /// Whether a bar stands in for the lines between epochs. By default a bar does when the stream is a terminal
  /// that has a width.
  std::optional<bool> progress_bar{};
  /// Show each phase's share of the time in every row. Otherwise the shares are shown only where training has waited
  /// for data.
  bool phase_times = false;
  /// Gives the words of the command that uses a file of weights, to print at the end. Without this, a line of C++ is
  /// printed.
  std::function<std::vector<std::string>(const std::filesystem::path&)> command_for{};
};

/// Prints what a run will do, its reports as a table, its notices, and its outcome. Lines fit the terminal, or 100
/// columns anywhere else. The trainer calls its hooks, and only rank 0 prints.
class ConsoleReporter {
 public:
  /// Writes to the standard output.
  ConsoleReporter() : ConsoleReporter(ConsoleOptions{}) {}
  /// Throws InputError for a null stream.
  explicit ConsoleReporter(const ConsoleOptions& options);

  /// Keeps the notices back until the plan has been printed.
  void on_fit_begin(const Run& run);
  /// Prints the model, the data, the devices, the batch, the length of the run, and where it starts.
  void on_plan(const RunPlan& plan);
  /// Draws the bar, at most ten times a second.
  void on_update_end(const Run& run);
  /// Draws a validation's bar.
  void on_progress(const TaskProgress& progress);
  /// Prints a row.
  void on_report(const Report& report);
  /// Prints the notice. On a terminal a warning is in colour, unless `NO_COLOR` is set.
  void on_notice(const Notice& notice);
  /// Prints the totals.
  void on_fit_end(const Run& run);
  /// Counts the warnings, and names the weights to use.
  void on_summary(const Summary& summary);
  /// Erases the bar, and prints the notices that were kept back.
  void on_fit_failure(const std::exception_ptr& failure);

 private:
  std::size_t width() const;
  static std::optional<double> share_done(const Run& run);
  void draw(const Run& run, std::optional<double> share);
  void release_notices();
  void print(const std::vector<std::string>& lines, bool warns = false);

  ConsoleOptions options_;
  bool bar_ = false;
  ProgressBar task_bar_;
  bool drawn_ = false;
  std::optional<std::vector<Notice>> held_;
  std::int64_t warnings_ = 0;
  std::int64_t lines_since_header_ = -1;  // -1 before the first
  std::optional<double> first_share_;
  std::string time_left_;
  detail::Stopwatch since_first_;
  detail::Stopwatch since_drawn_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/report/detail/console_reporter_impl.hpp"
#endif
