// Shows a run on the console: a progress bar on a terminal, plain lines anywhere else.
#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>

#include "etude/core/run.hpp"
#include "etude/core/stopwatch.hpp"
#include "etude/report/lines.hpp"

namespace etude {

/// The options of ConsoleReporter.
struct ConsoleOptions {
  /// Where to write. It must outlive the trainer.
  std::ostream* stream = &std::cout;
  /// Whether a bar stands in for the lines between epochs. By default it does when the stream is a terminal
  /// that has a width.
  std::optional<bool> progress_bar{};
};

/// Prints reports, notices and the outcome.
class ConsoleReporter {
 public:
  ConsoleReporter() : ConsoleReporter(ConsoleOptions{}) {}
  explicit ConsoleReporter(const ConsoleOptions& options)
      : out_(options.stream), bar_(options.progress_bar.value_or(is_terminal())) {
    detail::require_option(out_ != nullptr, "ConsoleReporter's stream", "null", "a stream");
  }

  void on_fit_begin(const Run& /*run*/) {
    first_share_.reset();
    eta_.clear();
  }

  void on_update_end(const Run& run) {
    const bool first = !first_share_;
    if (first || since_drawn_.seconds() >= 0.1) {
      since_drawn_.lap();
      const std::optional<double> share = share_done(run);
      estimate(share.value_or(0));
      if (bar_ && run.world().rank() == 0) {
        draw(run, share);
      }
    }
  }

  void on_report(const Report& report) {
    if (report.span != Span::train) {
      print(detail::line_of(report));
    } else if (!bar_) {
      print(detail::line_of(report) + eta_);
    }
  }

  void on_notice(const Notice& notice) { print(detail::line_of(notice)); }

  void on_fit_end(const Run& run) {
    if (run.world().rank() == 0) {
      print(detail::line_of(run.summary()));
    }
  }

 private:
  int descriptor() const {
    if (out_ == &std::cerr || out_ == &std::clog) {
      return STDERR_FILENO;
    }
    return out_ == &std::cout ? STDOUT_FILENO : -1;
  }

  /// 0 if the stream is no terminal.
  std::size_t columns() const {
    winsize window{};
    return ::ioctl(descriptor(), TIOCGWINSZ, &window) == 0 ? window.ws_col : 0;
  }

  // mpirun gives each rank a terminal of no width, even when its own output goes to a file.
  bool is_terminal() const {
    const char* term = std::getenv("TERM");
    return columns() > 0 && (term == nullptr || std::string_view(term) != "dumb");
  }

  /// How near the run is to whichever limit it will meet first, if that can be known.
  static std::optional<double> share_done(const Run& run) {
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

  // The clock starts after the first update, which pays for warming up.
  void estimate(double share) {
    if (!first_share_) {
      first_share_ = share;
      since_first_.lap();
    } else if (share > *first_share_) {
      eta_ = " | ETA " + detail::clock_time(since_first_.seconds() * (1 - share) / (share - *first_share_));
    }
  }

  void draw(const Run& run, std::optional<double> share) {
    constexpr std::size_t cells = 16;
    std::string line = detail::concat("epoch ", run.epoch(), "/", run.options().max_epoch);
    if (share) {
      const double done = std::min(*share, 1.0);
      const auto filled = static_cast<std::size_t>(done * cells);
      line += detail::concat(" [", std::string(filled, '#'), std::string(cells - filled, '.'), "] ",
                             static_cast<int>(100 * done), "%");
    } else {
      line += detail::concat(" batch ", run.progress().batches);
    }
    line += std::isnan(run.running_loss()) ? "" : " loss " + detail::figure(run.running_loss());
    line += " lr " + detail::figure(run.rate()) + eta_;
    // A line that wrapped could not be erased.
    if (const std::size_t width = columns(); width > 0) {
      line.resize(std::min(line.size(), width - 1));
    }
    *out_ << kErase << line << std::flush;
    drawn_ = true;
  }

  void print(const std::string& line) {
    *out_ << (std::exchange(drawn_, false) ? kErase : "") << line << '\n' << std::flush;
  }

  static constexpr const char* kErase = "\r\033[K";

  std::ostream* out_;
  bool bar_;
  bool drawn_ = false;
  std::optional<double> first_share_;
  std::string eta_;
  detail::Stopwatch since_first_;
  detail::Stopwatch since_drawn_;
};

}  // namespace etude
