// The console's text about a run, as lines of a given width.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <cstdint>
#include <iomanip>
#include <iterator>
#include <string>
#include <vector>

#include "etude/core/detail/amounts.hpp"
#include "etude/core/report.hpp"
#include "etude/core/run_plan.hpp"
#include "etude/report/detail/text_layout.hpp"

namespace etude::detail {

/// Four significant digits.
inline std::string figure(double value) {
  return std::abs(value) >= 1000 && std::abs(value) < 1e9 ? concat(std::llround(value))
                                                          : concat(std::setprecision(4), value);
}

/// "4:07" or "1:04:07".
inline std::string clock_time(double seconds) {
  const std::int64_t whole = std::llround(std::clamp(seconds, 0.0, 1e9));
  const auto two = [](std::int64_t part) { return concat(std::setfill('0'), std::setw(2), part); };
  return (whole >= 3600 ? concat(whole / 3600, ":", two(whole / 60 % 60)) : concat(whole / 60)) + ":" + two(whole % 60);
}

inline std::string size_in_words(const DataSize& size) {
  if (!size.utterances) {
    return "of unknown size";
  }
  return (size.hours ? duration_in_words(*size.hours) + " in " : "") + count_in_words(*size.utterances, "utterance");
}

inline std::string batch_in_words(const RunPlan& plan) {
  const std::int64_t batches = plan.ranks * plan.accum_grad;
  std::string text = count_in_words(batches, "batch") + " in an update";
  text += batches > 1 ? concat(" (", count_in_words(plan.ranks, "rank"), " x accum_grad ", plan.accum_grad, ")") : "";
  if (const DataSize& size = plan.train; size.utterances_per_batch) {
    const double utterances = *size.utterances_per_batch * static_cast<double>(batches);
    text += ": about " + count_in_words(std::llround(utterances), "utterance");
    text += size.hours && size.utterances > 0
                ? " or " + duration_in_words(*size.hours * utterances / static_cast<double>(*size.utterances))
                : "";
  }
  return text;
}

inline std::vector<std::string> lines_of(const RunPlan& plan, std::size_t width) {
  std::vector<std::string> lines;
  const auto add = [&](std::string label, const std::string& text) {
    constexpr std::size_t indent = 9;
    label.resize(indent - 1, ' ');
    std::ranges::move(wrapped(label, text, indent, width), std::back_inserter(lines));
  };
  add("model",
      concat(plan.model, ", with ", count_in_words(plan.parameters, "parameter"),
             plan.trainable < plan.parameters ? "; it trains " + count_in_words(plan.trainable, "parameter") : ""));
  add("data",
      size_in_words(plan.train) + (plan.valid ? "; validation " + size_in_words(*plan.valid) : "; no validation"));
  add("devices", concat(plan.ranks, " x ", plan.device, plan.policies.empty() ? "" : "; " + list_of(plan.policies)));
  if (!plan.kernels.empty()) {
    std::vector<std::string> fused;
    fused.reserve(plan.fused_operators.size());
    for (const auto& [name, count] : plan.fused_operators) {
      fused.push_back(concat(count, " ", name));
    }
    add("kernels", plan.kernels + (fused.empty() ? "" : "; fused: " + list_of(fused, 99)));
  }
  add("batch", batch_in_words(plan));
  add("length", concat(plan.last_update ? "about " + count_in_words(*plan.last_update, "update") + ", in " : "",
                       "at most ", count_in_words(plan.max_epoch, "epoch"),
                       plan.updates_per_epoch ? " of " + count_in_words(*plan.updates_per_epoch, "update") : ""));
  add("start", plan.resumed.empty() ? "afresh" : plan.resumed);
  return lines;
}

/// Reports as the rows of a table. A figure that has no column follows with its name, and goes on in further lines.
/// The parts of the loss, such as "loss_ctc", are left to the logs if the row would take more than one line.
struct ReportTable {
  std::size_t width;
  /// Whether there is a column for the time left.
  bool has_time_left;
  bool phase_times;

  std::string header() const { return row("", {"epoch", "update", "loss", "lr", "grad_norm", "utt/s", "left"}); }

  std::vector<std::string> lines_of(const Report& report, const std::string& time_left) const {
    const auto loss = report.metrics.find("loss");
    std::vector<std::string> cells{report.epoch > 0 ? concat(report.epoch) : "",
                                   report.epoch > 0 ? concat(report.updates) : "",
                                   loss != report.metrics.end() ? figure(loss->second) : ""};
    if (report.span != Span::valid && !report.only_logged) {
      cells.insert(cells.end(),
                   {report.rates.empty() ? "" : concat(&std::scientific, std::setprecision(2), report.rates.front()),
                    report.grad_norm ? figure(*report.grad_norm) : "",
                    figure(static_cast<double>(report.utterances) / std::max(report.seconds, 1e-9)), time_left});
    }
    const auto lines = [&](bool with_loss_parts) {
      return flowed(row(to_string(report.span), cells), named_figures(report, with_loss_parts), "  ", kNamedFrom,
                    width);
    };
    return lines(/*with_loss_parts=*/report.only_logged || lines(true).size() == 1);
  }

 private:
  static constexpr std::size_t kNamedFrom = 33;  // just after the loss

  /// The columns that do not fit are left out.
  std::string row(const std::string& kind, const std::vector<std::string>& cells) const {
    constexpr std::array<std::size_t, 7> widths{6, 9, 11, 10, 11, 9, 10};
    std::string line = kind + std::string(5 - kind.size(), ' ');
    for (std::size_t i = 0;
         i < std::min(cells.size(), widths.size() - (has_time_left ? 0 : 1)) && line.size() + widths[i] <= width; ++i) {
      line += " " + right_aligned(cells[i], widths[i] - 1);
    }
    return line;
  }

  std::vector<std::string> named_figures(const Report& report, bool with_loss_parts) const {
    std::vector<std::string> items{report.name.empty() ? "" : "[" + report.name + "]"};
    const auto add = [&](const std::string& name, double value) {
      items.push_back(name + " " + right_aligned(figure(value), 7));
    };
    for (const auto& [name, value] : report.metrics) {
      if (name != "loss" && (with_loss_parts || name.find("loss_") == std::string::npos)) {
        add(name, value);
      }
    }
    if (const std::optional<BestScore>& best = report.best; best && best->value) {
      items.push_back(best->is_new ? "* best " + best->metric + " so far"
                                   : concat("(best ", best->metric, " ", figure(*best->value), ")"));
    }
    if (report.only_logged || report.span == Span::valid) {
      return items;
    }
    if (report.loss_scale) {
      add("loss_scale", *report.loss_scale);
    }
    items.push_back(report.skipped_updates > 0 ? concat(report.skipped_updates, " skipped so far") : "");
    const auto percent = [](double share) { return right_aligned(concat(std::llround(100 * share), "%"), 3); };
    if (report.span == Span::epoch) {
      items.push_back(
          report.padded_frames > 0 ? "padding " + percent(padding_share(report.frames, report.padded_frames)) : "");
      for (const auto& [corpus, hours] : report.hours) {
        add("hours/" + corpus, hours);
      }
      if (report.gpu_memory) {
        add("peak_GiB", static_cast<double>(report.gpu_memory->peak_reserved) * 0x1p-30);
      }
    }
    const double seconds = std::max(report.seconds, 1e-9);
    if (const Timing& time = report.timing; phase_times || (seconds >= 2 && time.data > 0.2 * seconds)) {
      items.push_back(concat("data ", percent(time.data / seconds), "  forward ", percent(time.forward / seconds)));
      items.push_back(
          concat("backward ", percent(time.backward / seconds), "  optimizer ", percent(time.optimizer / seconds)));
    }
    return items;
  }
};

inline std::string line_of(const Summary& summary) {
  return concat(summary.status, " after ", clock_time(summary.seconds), ": ", count_in_words(summary.epochs, "epoch"),
                ", ", count_in_words(summary.updates, "update"), " applied, ", summary.skipped_updates, " skipped, ",
                count_in_words(summary.utterances, "utterance"),
                summary.guard_rejections > 0
                    ? "; the guard turned down " + count_in_words(summary.guard_rejections, "set") + " of weights"
                    : "");
}

/// A character between single quotes. The shell makes a control character itself, so that no terminal is sent one.
inline std::string quoted_character(std::string_view character) {
  if (printable(character) == character) {
    return character == "'" ? "'\\''" : std::string(character);
  }
  std::string escapes;
  for (const char byte : character) {
    escapes += concat("\\", &std::oct, static_cast<unsigned>(static_cast<unsigned char>(byte)));
  }
  return concat("'\"$(printf '", escapes, "')\"'");
}

/// A command that a shell can take from these lines.
inline std::vector<std::string> command_lines(const std::vector<std::string>& words, std::size_t width) {
  std::vector<std::string> lines{" "};
  for (const std::string& given : words) {
    const bool plain = !given.empty() && printable(given) == given && std::ranges::all_of(given, [](unsigned char c) {
      return c >= 0x80 || std::isalnum(c) != 0 ||
             std::string_view("+,-./:=@_").find(static_cast<char>(c)) != std::string_view::npos;
    });
    if (lines.back().size() > 1 && columns_of(lines.back()) + columns_of(given) + (plain ? 3 : 5) > width) {
      lines.back() += " \\";
      lines.emplace_back("   ");
    }
    lines.back() += " ";
    // A backslash at the end of a line joins the line to the next, but not inside single quotes.
    const std::string quote = plain ? "" : "'";
    lines.back() += quote;
    for (std::string_view rest = given; !rest.empty();) {
      const std::string character = quoted_character(take_character(rest).bytes);
      if (columns_of(lines.back()) + std::max<std::size_t>(plain ? 4 : 8, columns_of(character) + 2) >
          std::max<std::size_t>(width, 16)) {
        lines.back() += quote + "\\";
        lines.push_back(quote);
      }
      lines.back() += character;
    }
    lines.back() += quote;
  }
  return lines;
}

}  // namespace etude::detail
