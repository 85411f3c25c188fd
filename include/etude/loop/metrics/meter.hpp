// Weighted running means.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <string>

#include "etude/core/report.hpp"

namespace etude::detail {

/// A mean, kept as its two sums so that means can be merged exactly.
struct Mean {
  double sum = 0;
  double weight = 0;

  double value() const { return weight != 0 ? sum / weight : std::numeric_limits<double>::quiet_NaN(); }
  void add(const Mean& other) {
    sum += other.sum;
    weight += other.weight;
  }
};

/// The sums behind a Report.
struct Meter {
  std::map<std::string, Mean> means{};
  double weight = 0;
  std::int64_t utterances = 0;
  std::int64_t frames = 0;
  std::int64_t padded_frames = 0;
  Mean grad_norm{};
  Timing timing{};
  double seconds = 0;
  /// Each loss term times its scale, and the values from `Run::log`.
  std::map<std::string, Mean> scaled_terms{};
  std::map<std::string, Mean> logged{};
  std::map<std::string, double> hours{};

  void add_hours(const std::map<std::string, double>& more) {
    for (const auto& [corpus, amount] : more) {
      hours[corpus] += amount;
    }
  }

  void add(const Meter& other) {
    for (const auto member : {&Meter::means, &Meter::scaled_terms, &Meter::logged}) {
      for (const auto& [name, mean] : other.*member) {
        (this->*member)[name].add(mean);
      }
    }
    add_hours(other.hours);
    weight += other.weight;
    utterances += other.utterances;
    frames += other.frames;
    padded_frames += other.padded_frames;
    grad_norm.add(other.grad_norm);
    timing.data += other.timing.data;
    timing.forward += other.timing.forward;
    timing.backward += other.timing.backward;
    timing.optimizer += other.timing.optimizer;
    seconds += other.seconds;
  }

  double loss() const {
    if (scaled_terms.empty()) {
      return means.contains("loss") ? means.at("loss").value() : Mean{}.value();
    }
    double sum = 0;
    for (const auto& [name, mean] : scaled_terms) {
      sum += mean.value();
    }
    return sum;
  }

  Report report(Span span) const {
    Report report{.span = span,
                  .weight = weight,
                  .utterances = utterances,
                  .frames = frames,
                  .seconds = seconds,
                  .timing = timing,
                  .padded_frames = padded_frames,
                  .hours = hours};
    for (const auto& [name, mean] : means) {
      report.metrics[name] = mean.value();
    }
    if (!scaled_terms.empty()) {
      report.metrics["loss"] = loss();
    }
    for (const auto& [name, mean] : logged) {
      report.metrics[name == "loss" || means.contains(name) ? "logged/" + name : name] = mean.value();
    }
    if (grad_norm.weight > 0) {
      report.grad_norm = grad_norm.value();
    }
    return report;
  }
};

}  // namespace etude::detail
