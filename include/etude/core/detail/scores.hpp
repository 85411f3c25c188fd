// Compares validation scores.
#pragma once

#include <cmath>
#include <optional>
#include <string>

#include "etude/core/report.hpp"

namespace etude::detail {

/// The name of a validation set's loss that is not finite, or an empty string.
inline std::string non_finite_loss(const Metrics& metrics) {
  for (const auto& [name, value] : metrics) {
    if ((name == "loss" || name.ends_with("/loss")) && !std::isfinite(value)) {
      return name;
    }
  }
  return "";
}

/// A validation's value of the metric, if that value and the loss are finite: a broken model has an error rate too.
inline std::optional<double> score_in(const Metrics& metrics, const std::string& metric) {
  const auto found = metrics.find(metric);
  const bool counts = found != metrics.end() && std::isfinite(found->second) && non_finite_loss(metrics).empty();
  return counts ? std::optional(found->second) : std::nullopt;
}

/// A tie does not beat, and any score beats none.
inline bool beats(std::optional<double> score, std::optional<double> other, Better better) {
  return score && (!other || (better == Better::lower ? *score < *other : *score > *other));
}

}  // namespace etude::detail
