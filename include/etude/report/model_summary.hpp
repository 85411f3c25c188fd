// Counts a model's parameters.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <string>

#include "etude/core/module_view.hpp"

namespace etude {

/// A model's size. A tied weight counts once.
struct ModelSummary {
  /// The number of the parameters' values.
  std::int64_t parameters = 0;
  /// The number of values that are trained.
  std::int64_t trainable = 0;
  /// The size of the parameters and the buffers.
  std::int64_t bytes = 0;
};

/// Counts the parameters of a torch::nn or TorchScript module.
template <class Module>
ModelSummary summarize(const Module& module) {
  ModelSummary summary;
  for (const auto& [name, weight] : ModuleView(module).parameters()) {
    summary.parameters += weight.numel();
    summary.trainable += weight.requires_grad() ? weight.numel() : 0;
    summary.bytes += weight.numel() * weight.element_size();
  }
  for (const auto& [name, buffer] : ModuleView(module).buffers()) {
    summary.bytes += buffer.numel() * buffer.element_size();
  }
  return summary;
}

/// "1200 parameters, 300 trainable (25%), 0.0048 MB"
inline std::string to_string(const ModelSummary& summary) {
  const double share =
      static_cast<double>(summary.trainable) / static_cast<double>(std::max<std::int64_t>(summary.parameters, 1));
  return detail::concat(summary.parameters, " parameters, ", summary.trainable, " trainable (", std::setprecision(4),
                        100 * share, "%), ", static_cast<double>(summary.bytes) / 1e6, " MB");
}

}  // namespace etude
