// Chooses between the terms of a step's loss and their sum, where a step has given both.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "etude/core/detail/device.hpp"
#include "etude/core/error.hpp"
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

/// Whether every term has the weight of the whole loss, so that this one weight serves them all.
inline bool has_one_weight(const StepOutput& output, const TermWeights& weights) {
  if (const auto whole = weights.find(kWholeLoss); whole != weights.end()) {
    return counts_agree(output, weights) &&
           std::ranges::all_of(weights, [&](const auto& entry) { return entry.second == whole->second; });
  }
  const Number& whole = output.weight;
  return std::ranges::all_of(output.terms, [&](const auto& entry) {
    const std::optional<Number>& own = entry.second.weight;
    if (own && is_on_host(*own) && is_on_host(whole)) {
      return whole.value() == 0 || own->value() == whole.value();
    }
    return own && own->tensor().defined() && whole.tensor().defined() && own->tensor().is_alias_of(whole.tensor());
  });
}

/// Why an update of several batches may differ from an update on the joined batch.
enum class TermsFault : std::uint8_t { none, unknown_weights, other_weights, changed_loss, left_out };

/// The fault, with its fix.
inline std::string describe_terms_fault(TermsFault fault) {
  const std::string start =
      "the terms of the loss cannot each be given their weight, so an update differs from one on its batches joined. ";
  const std::string weigh = "Give etude::with_term_weights a function that ";
  if (fault == TermsFault::changed_loss) {
    return start + "The step changes `loss`. Change or add to `terms` instead, and set `loss` to {}";
  }
  if (fault == TermsFault::left_out) {
    return start + "The step leaves out a batch that has been counted. " + weigh + "gives such a batch weights of 0";
  }
  return start + (fault == TermsFault::other_weights ? "The step's inputs have other weights than the batch. " : "") +
         weigh + "calls the module's term_weights on the inputs that the step passes to the module";
}

/// What happens when a step's terms cannot each be given their weight.
struct InexactTerms {
  /// Whether the step then throws, before the batch's backward. Set it for a new run whose updates join batches.
  bool refused = false;
  /// The latest fault.
  TermsFault fault = TermsFault::none;

  explicit operator bool() const { return fault != TermsFault::none; }

  void note(TermsFault found) {
    if (found == TermsFault::none) {
      return;
    }
    if (refused) {
      throw Error(describe_terms_fault(found));
    }
    fault = found;
  }
};

/// Leaves `output` with either a loss or terms. An update that has term weights can take only terms, so a loss becomes
/// the term kWholeLoss there.
inline TermsFault choose_terms_or_sum(StepOutput& output, const TermWeights& weights) {
  const bool has_terms = output.sum_of_terms && !output.terms.empty();
  const bool takes_terms =
      has_terms && !weights.empty() && (!output.loss.defined() || output.sum_of_terms->is(output.loss));
  const auto whole = weights.find(kWholeLoss);
  if (whole != weights.end() && is_on_host(output.weight) && output.weight.value() == 0) {
    if (whole->second > 0 || std::ranges::all_of(weights, [](const auto& entry) { return entry.second == 0; })) {
      output.loss = at::Tensor();  // the step has left the batch out
      output.terms = {{kWholeLoss, {}}};
      return whole->second > 0 ? TermsFault::left_out : TermsFault::none;
    }
  }
  if (takes_terms) {
    output.loss = at::Tensor();
    std::erase_if(output.stats, [&](const auto& stat) { return output.terms.contains(stat.first); });
    return counts_agree(output, weights) ? TermsFault::none : TermsFault::other_weights;
  }
  if (!output.loss.defined() || (!has_terms && (whole == weights.end() || !output.terms.empty()))) {
    return TermsFault::none;
  }
  const bool is_exact = has_one_weight(output, weights);
  output.terms.clear();
  if (whole != weights.end()) {
    output.terms[kWholeLoss].loss = std::exchange(output.loss, {});
  }
  if (is_exact) {
    return TermsFault::none;
  }
  return weights.empty() ? TermsFault::unknown_weights : TermsFault::changed_loss;
}

}  // namespace etude::detail
