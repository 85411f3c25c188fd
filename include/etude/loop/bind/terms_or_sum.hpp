// Chooses between the terms of a step's loss and their sum, where a step has given both.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "etude/core/detail/device.hpp"
#include "etude/core/step_output.hpp"

namespace etude::detail {

/// Whether the host can read a number without waiting for a device.
inline bool is_on_host(const Number& number) {
  const at::Tensor& tensor = number.tensor();
  return !number.is_tensor() || (tensor.defined() && tensor.numel() == 1 && !is_asynchronous(tensor.device()));
}

/// Whether the step has counted the weights that the terms were given before it ran, as far as the host can see.
inline bool counts_agree(const StepOutput& output, const TermWeights& weights) {
  return std::ranges::all_of(output.terms, [&](const auto& entry) {
    const std::optional<Number>& counted = entry.second.weight;
    const auto given = weights.find(entry.first);
    return !counted || !is_on_host(*counted) || given == weights.end() || counted->value() == given->second;
  });
}

/// Leaves `output` with either a loss or terms. An update that has term weights can take only terms, so a loss becomes
/// the term kWholeLoss there. Gives false if an update of several batches may now differ from an update on the joined
/// batch.
inline bool choose_terms_or_sum(StepOutput& output, const TermWeights& weights) {
  const bool has_both = output.sum_of_terms && output.loss.defined() && !output.terms.empty();
  const bool is_sum = has_both && output.sum_of_terms->is(output.loss);
  const auto whole = weights.find(kWholeLoss);
  if (whole != weights.end() && whole->second > 0 && is_on_host(output.weight) && output.weight.value() == 0) {
    output.loss = at::Tensor();  // the step has left the batch out
    output.terms = {{kWholeLoss, {}}};
    return false;
  }
  if (is_sum && !weights.empty()) {
    output.loss = at::Tensor();
    std::erase_if(output.stats, [&](const auto& stat) { return output.terms.contains(stat.first); });
    return counts_agree(output, weights);
  }
  if (has_both) {
    output.terms.clear();
  }
  if (whole != weights.end() && output.loss.defined() && output.terms.empty()) {
    output.terms[kWholeLoss].loss = std::exchange(output.loss, {});
    return false;
  }
  return !has_both;
}

}  // namespace etude::detail
