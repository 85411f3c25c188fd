// The definitions for etude/report/console_reporter.hpp.
#pragma once

#include <algorithm>
#include <cmath>

#include "etude/report/console_reporter.hpp"
#include "etude/report/detail/lines.hpp"
#include "etude/report/detail/terminal.hpp"

namespace etude {

ETUDE_INLINE ConsoleReporter::ConsoleReporter(const ConsoleOptions& options) : options_(options) {
  detail::require_option(options.stream != nullptr, "ConsoleReporter's stream", "null", "a stream");
  bar_ = options.progress_bar.value_or(detail::is_terminal(*options.stream));
  task_bar_ = ProgressBar({.stream = options.stream});
}

ETUDE_INLINE void ConsoleReporter::on_fit_begin(const Run& /*run*/) {
  first_share_.reset();
  time_left_.clear();
  lines_since_header_ = -1;
  held_.emplace();
}

ETUDE_INLINE void ConsoleReporter::on_plan(const RunPlan& plan) {
  print(detail::lines_of(plan, width()));
  if (held_) {
    std::erase_if(*held_, [&](const Notice& notice) { return notice.message == plan.resumed; });
  }
  release_notices();
}

ETUDE_INLINE void ConsoleReporter::on_update_end(const Run& run) {
  release_notices();
  if (first_share_ && since_drawn_.seconds() < 0.1) {
    return;
  }
  since_drawn_.lap();
  const std::optional<double> share = share_done(run);
  if (const double done = share.value_or(0); !first_share_) {
    first_share_ = done;
    since_first_.lap();  // the clock starts after the first update, which pays for warming up
  } else if (done > *first_share_) {
    time_left_ = detail::clock_time(since_first_.seconds() * (1 - done) / (done - *first_share_));
  }
  if (bar_ && run.world().rank() == 0) {
    draw(run, share);
  }
}

ETUDE_INLINE void ConsoleReporter::on_progress(const TaskProgress& progress) {
  if (const bool terminal = detail::is_terminal(*options_.stream); bar_ || !terminal) {
    task_bar_(progress);
    drawn_ = drawn_ || terminal;
  }
}

ETUDE_INLINE void ConsoleReporter::on_report(const Report& report) {
  release_notices();
  if (bar_ && report.span == Span::train && !report.only_logged) {
    return;
  }
  const detail::ReportTable table{.width = width(), .has_time_left = !bar_, .phase_times = options_.phase_times};
  if (lines_since_header_ < 0 || lines_since_header_ >= 40) {
    print({table.header()});
    lines_since_header_ = 0;
  }
  print(table.lines_of(report, time_left_));
}

ETUDE_INLINE void ConsoleReporter::on_notice(const Notice& notice) {
  if (held_) {
    held_->push_back(notice);
    return;
  }
  const bool warns = notice.kind != NoticeKind::info;
  warnings_ += warns ? 1 : 0;
  print(detail::wrapped("", (warns ? "warning: " : "") + notice.message, 2, width()), warns);
}

ETUDE_INLINE void ConsoleReporter::on_fit_end(const Run& run) {
  release_notices();
  if (run.world().rank() == 0) {
    print(detail::wrapped("", detail::line_of(run.summary()), 2, width()));
  }
}

ETUDE_INLINE void ConsoleReporter::on_summary(const Summary& summary) {
  if (const std::int64_t count = std::exchange(warnings_, 0); count > 0) {
    print(detail::wrapped("", detail::count_in_words(count, "warning") + " in all; see above", 2, width()),
          /*warns=*/true);
  }
  if (summary.status == Status::preempted) {
    print(detail::wrapped("", "the run has been saved: start it again in the same way, and it goes on", 2, width()));
  } else if (!summary.weights.empty() && summary.updates > 0) {
    print(detail::wrapped("", "the weights to use are in " + summary.weights.string() + ":", 2, width()));
    print(options_.command_for
              ? detail::command_lines(options_.command_for(summary.weights), width())
              : detail::flowed(" ",
                               {"etude::load_pretrained(model,", detail::concat("{.path = ", summary.weights, "});")},
                               " ", 4, width()));
  }
}

ETUDE_INLINE void ConsoleReporter::on_fit_failure(const std::exception_ptr& /*failure*/) {
  release_notices();
  print({});
  warnings_ = 0;
}

ETUDE_INLINE std::size_t ConsoleReporter::width() const {
  const std::size_t columns = detail::terminal_columns(*options_.stream);
  return columns > 0 ? columns : 100;
}

/// How near the run is to the first limit that it will meet, if the run's length can be known.
ETUDE_INLINE std::optional<double> ConsoleReporter::share_done(const Run& run) {
  const auto ratio = [](std::int64_t a, std::int64_t b) { return static_cast<double>(a) / static_cast<double>(b); };
  const Progress& progress = run.progress();
  std::optional<double> share;
  if (const std::int64_t batches = progress.batches_in_epoch.value_or(0); batches > 0 || progress.epochs > 0) {
    share = (static_cast<double>(progress.epochs) + (batches > 0 ? ratio(progress.batches, batches) : 0)) /
            static_cast<double>(run.options().max_epoch);
  }
  if (run.options().max_update > 0) {
    share = std::max(share.value_or(0), ratio(progress.updates, run.options().max_update));
  }
  return share;
}

ETUDE_INLINE void ConsoleReporter::draw(const Run& run, std::optional<double> share) {
  std::string line = detail::concat("epoch ", run.epoch(), "/", run.options().max_epoch);
  if (share) {
    line += " " + detail::bar_of(*share);
  } else {
    line += detail::concat(" batch ", run.progress().batches);
  }
  line += std::isnan(run.running_loss()) ? "" : " loss " + detail::figure(run.running_loss());
  line += " lr " + detail::figure(run.rate()) + (time_left_.empty() ? "" : ", " + time_left_ + " left");
  // A line that wrapped could not be erased.
  line.resize(std::min(line.size(), width() - 1));
  *options_.stream << detail::kEraseLine << line << std::flush;
  drawn_ = true;
}

ETUDE_INLINE void ConsoleReporter::release_notices() {
  if (std::optional<std::vector<Notice>> held = std::exchange(held_, std::nullopt)) {
    std::ranges::for_each(*held, [this](const Notice& notice) { on_notice(notice); });
  }
}

ETUDE_INLINE void ConsoleReporter::print(const std::vector<std::string>& lines, bool warns) {
  const bool yellow = warns && detail::has_colour(*options_.stream);
  std::string text = std::exchange(drawn_, false) ? detail::kEraseLine : "";
  for (const std::string& line : lines) {
    const std::string bare = line.substr(0, line.find_last_not_of(' ') + 1);
    text += yellow ? "\033[33m" + bare + "\033[0m\n" : bare + "\n";
  }
  lines_since_header_ += lines_since_header_ >= 0 ? std::ssize(lines) : 0;
  *options_.stream << text << std::flush;
}

}  // namespace etude
