// The definitions for etude/report/progress_bar.hpp.
#pragma once

#include <utility>

#include "etude/report/detail/lines.hpp"
#include "etude/report/detail/terminal.hpp"
#include "etude/report/progress_bar.hpp"

namespace etude {

ETUDE_INLINE ProgressBar::ProgressBar(const ProgressBarOptions& options) : options_(options) {
  detail::require_option(options.stream != nullptr, "ProgressBar's stream", "null", "a stream");
}

ETUDE_INLINE void ProgressBar::operator()(const TaskProgress& progress) {
  std::ostream& out = *options_.stream;
  if (progress.finished) {
    out << (std::exchange(drawn_, false) ? detail::kEraseLine : "") << std::flush;
    task_.clear();
    return;
  }
  if (progress.task != task_) {
    task_ = progress.task;
    since_start_.lap();
    since_shown_.lap();
  }
  if (since_shown_.seconds() < std::min(0.1, options_.line_interval)) {
    return;
  }
  const bool terminal = detail::is_terminal(out);
  if (terminal ? since_start_.seconds() < options_.delay : since_shown_.seconds() < options_.line_interval) {
    return;
  }
  since_shown_.lap();
  const double share = progress.share.value_or(0);
  std::string figures = progress.share ? " " + detail::bar_of(share) : ":";
  figures += detail::concat(" ", progress.done, " ", progress.unit);
  if (share > 0 && share < 1) {
    figures += ", " + detail::clock_time(since_start_.seconds() * (1 - share) / share) + " left";
  }
  // A line that wrapped could not be erased, so the task's name gives way to the figures.
  const std::size_t width = terminal ? detail::terminal_columns(out) - 1 : 100;
  const std::string line =
      std::string(detail::fitting(task_, width - std::min(width, figures.size()))) + figures.substr(0, width);
  out << (terminal ? detail::kEraseLine + line : line + "\n") << std::flush;
  drawn_ = terminal;
}

}  // namespace etude
