// What became of an update: decided on the device, and read by the host later.
#pragma once

#include <cmath>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/engine.hpp"
#include "etude/core/fit_options.hpp"
#include "etude/loop/grad_norm.hpp"
#include "etude/loop/roster.hpp"
#include "etude/loop/tally.hpp"

namespace etude::detail {

/// One window of batches, from its first forward until the host has read its outcome.
class Verdict {
 public:
  /// The device's decision, for the optimizer, the scaler and the buffers.
  struct Decision {
    at::Tensor grad_scale;
    at::Tensor overflow;
    at::Tensor skip;
  };

  explicit Verdict(at::Device device) : tally_(device) {}

  /// The optimizer that it is for.
  std::int64_t optim_idx = kAllOptimizers;

  Tally& tally() { return tally_; }
  const Tally& tally() const { return tally_; }

  /// Gives the update up on the host.
  void cancel(std::string reason) { cancelled_ = std::move(reason); }
  bool cancelled() const { return !cancelled_.empty(); }

  /// `grads` are the window's times `divisor`. Their p-norm is clipped to `limit`, unless that is 0.
  Decision decide(Engine& engine, std::span<const at::Tensor> grads, const Window& window, const at::Tensor& divisor,
                  double limit, double p) {
    std::vector<at::Tensor> used;
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (grads[i].defined() && (grads[i].numel() > 0 || engine.slice(i))) {
        used.push_back(grads[i]);
        used_.push_back(i);
      }
    }
    if (used.empty()) {
      throw Error(concat("the loss of ", tally_.describe(), " gave no parameter of ",
                         optim_idx == kAllOptimizers ? "the model" : concat("optimizer ", optim_idx),
                         " a gradient: register the modules that compute it"));
    }
    const at::Tensor norms = engine.whole_norms(norms_of(used, p), p);
    const at::Tensor scaled_norm = at::linalg_vector_norm(norms, p);
    const at::Tensor norm = scaled_norm / divisor;
    const at::Tensor poison = window.losses * 0;  // NaN if any batch's loss was not finite
    const at::Tensor clip = limit > 0 ? ((norm + 1e-6) / limit).clamp_min(1) : at::Tensor();
    Decision decision{.grad_scale = (clip.defined() ? divisor * clip : divisor).to(at::kFloat),
                      .overflow = (scaled_norm * poison).isnan().logical_and_(divisor).to(at::kFloat),
                      .skip = (norm * poison).isnan().to(at::kFloat)};
    norms_ = tally_.numbers().add_all(norms);
    norm_ = tally_.numbers().add(norm);
    losses_ = tally_.numbers().add(window.losses);
    weight_ = tally_.numbers().add(window.weight);
    return decision;
  }

  void note_loss_scale(const at::Tensor& scale) { loss_scale_ = tally_.numbers().add(scale); }

  // The rest may be called once the tally's numbers have arrived.

  bool applied() const { return !cancelled() && std::isfinite(grad_norm()) && std::isfinite(read(losses_)); }
  double loss() const { return cancelled() ? NAN : read(losses_) / read(weight_); }
  double grad_norm() const { return cancelled() ? NAN : read(norm_); }

  std::optional<double> loss_scale() const { return loss_scale_ ? std::optional(read(*loss_scale_)) : std::nullopt; }

  /// Whether it was skipped for values that are not finite.
  bool overflowed() const { return !applied() && !cancelled() && read(weight_) != 0; }

  /// Why it was skipped.
  std::string reason(const NamedTensors& parameters) const {
    if (!overflowed()) {
      return cancelled() ? cancelled_ : "its weight is zero";
    }
    std::string reason = std::isfinite(read(losses_)) ? "" : concat("the loss is ", read(losses_));
    std::vector<std::size_t> bad;
    for (std::size_t i = 0; i < used_.size(); ++i) {
      if (!std::isfinite(read(norms_ + i))) {
        bad.push_back(used_[i]);
      }
    }
    if (!bad.empty()) {
      reason += concat(reason.empty() ? "" : " and ", "the gradient of '", parameters[bad.front()].first,
                       "' is not finite", bad.size() > 1 ? concat(" (nor are ", bad.size() - 1, " more)") : "");
    }
    return reason.empty() ? "the gradient's norm is not finite" : reason;
  }

 private:
  double read(Readback::Slot slot) const { return tally_.numbers()[slot]; }

  Tally tally_;
  std::string cancelled_;
  Readback::Slot norms_ = 0;       // the first of them
  std::vector<std::size_t> used_;  // which parameter each norm belongs to
  Readback::Slot norm_ = 0;
  Readback::Slot losses_ = 0;
  Readback::Slot weight_ = 0;
  std::optional<Readback::Slot> loss_scale_;
};

}  // namespace etude::detail
