// Reports, notices and summaries as JSON.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "etude/core/report.hpp"

namespace etude::detail {

/// The trainer's own figures.
inline nlohmann::ordered_json figures_of(const Report& report) {
  nlohmann::ordered_json rest;
  for (std::size_t group = 0; group < report.rates.size(); ++group) {
    rest[group == 0 ? "lr" : concat("lr_", group)] = report.rates[group];
  }
  if (report.grad_norm) {
    rest["grad_norm"] = *report.grad_norm;
  }
  if (report.loss_scale) {
    rest["loss_scale"] = *report.loss_scale;
  }
  rest["weight"] = report.weight;
  rest["utterances"] = report.utterances;
  rest["seconds"] = report.seconds;
  rest["utterances_per_second"] = static_cast<double>(report.utterances) / report.seconds;
  if (report.frames > 0) {
    rest["frames_per_second"] = static_cast<double>(report.frames) / report.seconds;
  }
  if (report.padded_frames > 0) {
    rest["padding"] = padding_share(report.frames, report.padded_frames);
  }
  for (const auto& [corpus, hours] : report.hours) {
    rest["hours/" + corpus] = hours;
  }
  rest["data_seconds"] = report.timing.data;
  rest["forward_seconds"] = report.timing.forward;
  if (report.span != Span::valid) {
    rest["backward_seconds"] = report.timing.backward;
    rest["optimizer_seconds"] = report.timing.optimizer;
  }
  if (const auto& memory = report.gpu_memory) {
    rest["gpu_allocated_bytes"] = memory->allocated;
    rest["gpu_peak_allocated_bytes"] = memory->peak_allocated;
    rest["gpu_reserved_bytes"] = memory->reserved;
    rest["gpu_peak_reserved_bytes"] = memory->peak_reserved;
  }
  return rest;
}

/// One flat object. A stat named like one of the trainer's own figures becomes "stats/<name>".
inline nlohmann::ordered_json json_of(const Report& report) {
  nlohmann::ordered_json row;
  row["kind"] = to_string(report.span);
  if (!report.name.empty()) {
    row["set"] = report.name;
  }
  row["epoch"] = report.epoch;
  row["updates"] = report.updates;
  row["skipped_updates"] = report.skipped_updates;
  const nlohmann::ordered_json rest =
      report.only_logged ? nlohmann::ordered_json{{"only_logged", true}} : figures_of(report);
  for (const auto& [name, value] : report.metrics) {
    row[row.contains(name) || rest.contains(name) ? "stats/" + name : name] = value;
  }
  row.update(rest);
  return row;
}

inline nlohmann::ordered_json json_of(const Notice& notice) {
  return {{"kind", to_string(notice.kind)}, {"message", notice.message}, {"keys", notice.keys}};
}

inline nlohmann::ordered_json json_of(const Summary& summary) {
  nlohmann::ordered_json all = {{"status", to_string(summary.status)},
                                {"updates", summary.updates},
                                {"skipped_updates", summary.skipped_updates},
                                {"utterances", summary.utterances},
                                {"epochs", summary.epochs},
                                {"rejected_utterances", summary.rejected_utterances},
                                {"dropped_utterances", summary.dropped_utterances},
                                {"unreadable_utterances", summary.unreadable_utterances},
                                {"seconds", summary.seconds},
                                {"train", json_of(summary.train)}};
  if (summary.valid) {
    all["valid"] = json_of(*summary.valid);
  }
  if (summary.guard_rejections > 0) {
    all["guard_rejections"] = summary.guard_rejections;
  }
  return all;
}

/// JSON text and a newline. A key that is not UTF-8 must not end a run, so its bad bytes are replaced.
inline std::string json_text(const nlohmann::ordered_json& value, int indent = -1) {
  return value.dump(indent, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace etude::detail
