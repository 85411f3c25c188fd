// An update after its all-reduce: the reduced window, and the queued step whose outcome the host reads later.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "etude/loop/metrics/batch_outputs.hpp"
#include "etude/policy/strategy.hpp"

namespace etude::detail {

/// One update's micro-batches, after the all-reduce.
struct ReducedWindow {
  /// Over all ranks.
  AccumulationWindow sums;
  /// The optimizer that the update is for.
  std::int64_t optim_idx;
  /// This rank's losses and stats, for the metrics.
  BatchOutputs outputs;
  /// The unit of the sums' weight; 0 with loss terms.
  double reference_weight;
  /// Whether this rank has had a batch that skipped no trainable layer.
  bool expects_gradient;

  bool has_gradients() const { return sums.cancelled.empty() && sums.weight.defined(); }
};

/// The divisor of the summed gradients: the window's weight, times the loss scale if there is one.
inline at::Tensor divisor_of(const AccumulationWindow& sums, const at::Tensor& loss_scale) {
  return loss_scale.defined() ? sums.weight * loss_scale : sums.weight;
}

struct PendingStep {
  BatchOutputs outputs;
  std::int64_t optim_idx;
  /// For naming a gradient that is not finite.
  const NamedTensors* parameters;
  /// Why the host has given the update up; empty if it has not.
  std::string cancelled{};
  /// The device's decision, as an fp32 scalar there; undefined if no step was queued.
  at::Tensor skip{};
  /// Under loss scaling: the unit of the update's weight, and the number of its batches.
  double reference_weight = 0;
  std::int64_t batches = 1;
  /// The parameters that have a gradient.
  std::vector<std::size_t> used{};
  /// Where `outputs.numbers()` has the values that decide the outcome. Each parameter in `used` has a norm.
  Readback::Slot losses_slot = 0;
  Readback::Slot weight_slot = 0;
  Readback::Slot grad_norm_slot = 0;
  Readback::Slot first_norm_slot = 0;
  std::optional<Readback::Slot> scale_slot{};

  // The rest may be called after `outputs.wait`.

  double read(Readback::Slot slot) const { return outputs.numbers()[slot]; }
  bool applied() const { return cancelled.empty() && std::isfinite(grad_norm()) && std::isfinite(read(losses_slot)); }
  double loss() const { return cancelled.empty() ? read(losses_slot) / read(weight_slot) : NAN; }
  double grad_norm() const { return cancelled.empty() ? read(grad_norm_slot) : NAN; }
  std::optional<double> loss_scale() const { return scale_slot ? std::optional(read(*scale_slot)) : std::nullopt; }

  /// The mean weight of the update's batches, in the unit `reference_weight`.
  double mean_weight() const { return cancelled.empty() ? read(weight_slot) / static_cast<double>(batches) : 0; }

  /// Whether the update was skipped for values that are not finite.
  bool overflowed() const { return !applied() && cancelled.empty() && read(weight_slot) != 0; }

  /// Why the update was skipped.
  std::string reason() const {
    if (!overflowed()) {
      return cancelled.empty() ? "its weight is zero" : cancelled;
    }
    std::string reason = std::isfinite(read(losses_slot)) ? "" : concat("the loss is ", read(losses_slot));
    std::vector<std::size_t> bad;
    for (std::size_t i = 0; i < used.size(); ++i) {
      if (!std::isfinite(read(first_norm_slot + i))) {
        bad.push_back(used[i]);
      }
    }
    if (!bad.empty()) {
      reason += concat(reason.empty() ? "" : " and ", "the gradient of '", (*parameters)[bad.front()].first,
                       "' is not finite",
                       bad.size() > 1 ? concat(" (nor ", bad.size() > 2 ? "are " : "is ", bad.size() - 1,
                                               " more), up to '", (*parameters)[bad.back()].first, "'")
                                      : "");
    }
    return reason.empty() ? "the gradient's norm is not finite" : reason;
  }
};

}  // namespace etude::detail
