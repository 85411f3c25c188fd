// An update after its all-reduce: the reduced window, and the queued step whose outcome the host reads later.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <utility>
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

  bool has_gradients() const { return sums.cancelled.empty() && sums.weight.defined(); }
};

/// The divisor of the summed gradients: the window's weight, times the loss scale if there is one.
inline at::Tensor divisor_of(const AccumulationWindow& sums, const at::Tensor& loss_scale) {
  return loss_scale.defined() ? sums.weight * loss_scale : sums.weight;
}

class PendingStep {
 public:
  /// `parameters` are for naming a gradient that is not finite.
  PendingStep(BatchOutputs outputs, std::int64_t optim_idx, const NamedTensors& parameters)
      : outputs_(std::move(outputs)), optim_idx_(optim_idx), parameters_(&parameters) {}

  BatchOutputs& outputs() { return outputs_; }
  const BatchOutputs& outputs() const { return outputs_; }
  std::int64_t optim_idx() const { return optim_idx_; }

  void set_loss_scale(const at::Tensor& scale) { loss_scale_ = outputs_.numbers().add(scale); }

  /// The device's decision, as an fp32 scalar there; undefined if no step was queued.
  const at::Tensor& skip() const { return skip_; }
  void set_skip(at::Tensor skip) { skip_ = std::move(skip); }

  void set_weight_unit(double reference_weight, std::int64_t batches) {
    reference_weight_ = reference_weight;
    batches_ = batches;
  }

  /// Gives the update up on the host.
  void cancel(std::string reason) { cancelled_ = std::move(reason); }

  /// Takes the values on the device that decide the outcome. `norms` has one for each parameter in `used`.
  void set_results(const at::Tensor& losses, const at::Tensor& weight, const at::Tensor& grad_norm,
                   const at::Tensor& norms, std::vector<std::size_t> used) {
    losses_ = outputs_.numbers().add(losses);
    weight_ = outputs_.numbers().add(weight);
    norm_ = outputs_.numbers().add(grad_norm);
    first_norm_ = outputs_.numbers().add_all(norms);
    used_ = std::move(used);
  }

  // The rest may be called after `outputs().wait`.

  bool applied() const { return !cancelled() && std::isfinite(grad_norm()) && std::isfinite(read(losses_)); }
  double loss() const { return cancelled() ? NAN : read(losses_) / read(weight_); }
  double grad_norm() const { return cancelled() ? NAN : read(norm_); }
  std::optional<double> loss_scale() const { return loss_scale_ ? std::optional(read(*loss_scale_)) : std::nullopt; }

  /// The mean weight of the update's batches, in the unit `reference_weight`.
  double mean_weight() const { return cancelled() ? 0 : read(weight_) / static_cast<double>(batches_); }
  double reference_weight() const { return reference_weight_; }

  /// Whether the update was skipped for values that are not finite.
  bool overflowed() const { return !applied() && !cancelled() && read(weight_) != 0; }

  /// Why the update was skipped.
  std::string reason() const {
    if (!overflowed()) {
      return cancelled() ? cancelled_ : "its weight is zero";
    }
    std::string reason = std::isfinite(read(losses_)) ? "" : concat("the loss is ", read(losses_));
    std::vector<std::size_t> bad;
    for (std::size_t i = 0; i < used_.size(); ++i) {
      if (!std::isfinite(read(first_norm_ + i))) {
        bad.push_back(used_[i]);
      }
    }
    if (!bad.empty()) {
      reason += concat(reason.empty() ? "" : " and ", "the gradient of '", (*parameters_)[bad.front()].first,
                       "' is not finite",
                       bad.size() > 1 ? concat(" (nor ", bad.size() > 2 ? "are " : "is ", bad.size() - 1,
                                               " more), up to '", (*parameters_)[bad.back()].first, "'")
                                      : "");
    }
    return reason.empty() ? "the gradient's norm is not finite" : reason;
  }

 private:
  bool cancelled() const { return !cancelled_.empty(); }
  double read(Readback::Slot slot) const { return outputs_.numbers()[slot]; }

  BatchOutputs outputs_;
  std::int64_t optim_idx_;
  const NamedTensors* parameters_;
  std::string cancelled_;
  at::Tensor skip_;
  double reference_weight_ = 0;
  std::int64_t batches_ = 1;
  std::vector<std::size_t> used_;
  Readback::Slot losses_ = 0;
  Readback::Slot weight_ = 0;
  Readback::Slot norm_ = 0;
  Readback::Slot first_norm_ = 0;
  std::optional<Readback::Slot> loss_scale_;
};

}  // namespace etude::detail
