// One optimizer update: forward and backward over a window of batches, then the step.
#pragma once

#include <cmath>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "etude/cuda/memory.hpp"
#include "etude/loop/buffer_snapshot.hpp"
#include "etude/loop/parts.hpp"
#include "etude/loop/phase_clock.hpp"
#include "etude/loop/verdict.hpp"

namespace etude::detail {

inline void require_trainable(const NamedTensors& parameters) {
  for (const auto& [name, weight] : parameters) {
    if (weight.is_inference()) {
      throw Error(concat("the parameter '", name,
                         "' was made under InferenceMode, so it cannot be trained: build or load the model outside "
                         "InferenceMode, or under `c10::InferenceMode off(false)`"));
    }
    if (weight.requires_grad() && (!weight.is_floating_point() || !weight.is_non_overlapping_and_dense())) {
      throw Error(concat("the parameter '", name, "' is not a dense, real tensor: register a .clone() of a slice"));
    }
  }
  if (std::ranges::none_of(parameters, [](const auto& entry) { return entry.second.requires_grad(); })) {
    throw Error(
        "the model has no parameter to train: register its modules, unfreeze some with requires_grad_(true), and do "
        "not freeze a TorchScript module when exporting it");
  }
}

/// The update applies the gradient of sum(weight x loss) / sum(weight), whose divisor is known only at the end. So
/// backward runs on loss x weight / reference, and the optimizer divides by the rest. The reference is a power of two
/// near the first weight seen: it changes no bit in fp32, and keeps fp16 gradients in range.
class Updater {
 public:
  Updater(Parts& parts, const FitOptions& options, PhaseClock& clock)
      : parts_(parts),
        options_(options),
        clock_(clock),
        device_(parts.world.device()),
        buffers_(parts.module.buffers()),
        cache_(device_, options.gpu_cache_limit) {
    require_trainable(parts.module.parameters());
    engine_ = parts.make_engine(parts.module);
    parts.optimizer.bind(engine_->parameters());
    parts.precision.start(device_);
  }

  const NamedTensors& parameters() const { return engine_->parameters(); }

  void fields(const auto& visit) { visit("reference_weight", reference_); }

  void begin() {
    verdict_ = std::make_unique<Verdict>(device_);
    host_weight_ = 0;
    device_weight_.reset();
    losses_.reset();
    buffers_.take();
  }

  /// Adds one batch's gradient. Once the window has run out of memory, its other batches are only noted.
  void accumulate(BatchNote note, Step step) {
    if (!verdict_->cancelled()) {
      try {
        clock_.enter(&Timing::forward);
        const StepOutput output = parts_.precision.forward(device_, step);
        clock_.enter(&Timing::backward);
        backward(output, note);
        clock_.enter(nullptr);
        verdict_->tally().add(note, output);
        return;
      } catch (const std::exception& error) {
        if (!is_out_of_memory(error)) {
          throw;
        }
        const std::string message = message_of(error);
        verdict_->cancel(
            concat("batch ", note.index + 1, " ran out of memory: ", message.substr(0, message.find('\n'))));
      }
      clock_.enter(nullptr);
      engine_->drop_gradients();
      cache_.release();
    }
    verdict_->tally().add(std::move(note));
  }

  /// Queues the step, which the device skips if it must, and returns without its outcome.
  std::unique_ptr<Verdict> finish(std::span<const double> rates) {
    const torch::NoGradGuard no_grad;
    clock_.enter(&Timing::optimizer);
    if (!losses_.defined()) {
      verdict_->cancel("its weight is zero");
    }
    const at::Tensor scale = parts_.precision.loss_scale();
    if (scale.defined()) {
      verdict_->note_loss_scale(scale);
    }
    if (verdict_->cancelled()) {
      buffers_.restore();
    } else {
      step(rates, scale);
    }
    engine_->drop_gradients();
    clock_.enter(nullptr);
    verdict_->tally().numbers().send();
    if (options_.reset_gpu_cache) {
      cache_.trim();
    }
    return std::move(verdict_);
  }

 private:
  at::Tensor scalar(double value) const { return at::scalar_tensor(value, at::device(device_).dtype(at::kDouble)); }

  void backward(const StepOutput& output, const BatchNote& note) {
    const std::optional<double> weight = known_weight(output, note);
    if (weight == 0) {
      return;
    }
    require_scalar(output.loss, "loss", note);
    if (!output.loss.requires_grad()) {
      throw Error(concat("the loss for ", note.describe(),
                         " has no gradient: compute it from the model's parameters, without detach(), item() or "
                         "NoGradGuard"));
    }
    if (reference_ == 0) {
      const double first = output.weight.value();  // the run's one wait for a weight that is on the device
      reference_ = first > 0 ? std::exp2(std::round(std::log2(first))) : 1;
    }
    at::Tensor factor;
    if (weight) {
      host_weight_ += *weight / reference_;
      factor = scalar(*weight / reference_);
    } else {
      factor = output.weight.tensor().detach().to(at::kDouble).squeeze() / reference_;
      device_weight_ = device_weight_.defined() ? device_weight_ + factor : factor;
    }
    if (const at::Tensor scale = parts_.precision.loss_scale(); scale.defined()) {
      factor = factor * scale;
    }
    const at::Tensor loss = output.loss.detach().to(device_, at::kDouble).squeeze();
    losses_ = losses_.defined() ? losses_ + loss : loss;
    output.loss.backward(factor.to(output.loss.options()).view(output.loss.sizes()));
  }

  void step(std::span<const double> rates, const at::Tensor& scale) {
    at::Tensor divisor = device_weight_.defined() ? device_weight_ + host_weight_ : scalar(host_weight_);
    if (scale.defined()) {
      divisor = divisor * scale;
    }
    const std::span<const at::Tensor> grads = engine_->gradients();
    const Verdict::Decision decision = verdict_->decide(grads, divisor, losses_, options_);
    parts_.optimizer.step({.grads = grads, .rates = rates, .grad_scale = decision.grad_scale, .skip = decision.skip});
    buffers_.restore_if(decision.skip);
    if (scale.defined()) {
      parts_.precision.update_scale(decision.overflow);
    }
  }

  Parts& parts_;
  const FitOptions& options_;
  PhaseClock& clock_;
  at::Device device_;
  BufferSnapshot buffers_;
  GpuCache cache_;
  std::unique_ptr<Engine> engine_;
  double reference_ = 0;

  // The window under way. Its weight, over the reference, is the sum of a host part and a device part.
  std::unique_ptr<Verdict> verdict_;
  double host_weight_ = 0;
  at::Tensor device_weight_;
  at::Tensor losses_;
};

}  // namespace etude::detail
