// From an update's reduced gradients to its optimizer step: unscaling, gradient clipping, and the skip on an overflow.
#pragma once

#include <ATen/Context.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "etude/core/detail/cuda/memory.hpp"
#include "etude/core/detail/run_context.hpp"
#include "etude/core/random.hpp"
#include "etude/loop/bind/components.hpp"
#include "etude/loop/metrics/phase_clock.hpp"
#include "etude/loop/update/buffer_snapshot.hpp"
#include "etude/loop/update/grad_norm.hpp"
#include "etude/loop/update/optimizer_schedules.hpp"
#include "etude/loop/update/pending_step.hpp"

namespace etude::detail {

/// The true gradients are `values` over `divisor`, which is a scalar on the device.
struct ScaledGradients {
  std::vector<at::Tensor> values;
  at::Tensor divisor;
};

/// What the device has decided, as fp32 scalars there: for the optimizer, the loss scaler and the buffers.
struct StepDecision {
  /// The gradients' divisor, which combines the weighting, the loss scale and clipping.
  at::Tensor grad_scale;
  at::Tensor overflow;
  at::Tensor skip;
};

/// Nothing here reads from the device, unless the optimizer does.
class OptimizerStepper {
 public:
  OptimizerStepper(Strategy& strategy, AnyOptimizer& optimizer, const Precision& precision, BufferSnapshot& buffers,
                   PhaseClock& clock, const FitOptions& options, const World& world)
      : strategy_(strategy),
        optimizer_(optimizer),
        precision_(precision),
        buffers_(buffers),
        clock_(clock),
        options_(options),
        communicator_(world),
        device_(world.device()),
        cache_limit_(options.gpu_cache_limit * gpu_capacity(device_)) {}

  /// Takes the window's outputs.
  PendingStep begin_step(ReducedWindow& window) {
    clock_.enter(&Timing::optimizer);
    PendingStep step{std::move(window.outputs), window.optim_idx, &strategy_.parameters()};
    if (const at::Tensor scale = precision_.loss_scale(); scale.defined()) {
      step.scale_slot = step.outputs.numbers().add(scale);
      step.reference_weight = window.reference_weight;
      step.batches = window.sums.batches;
    }
    return step;
  }

  /// The strategy's gradients, without the gradients of the optimizers that this update does not step.
  ScaledGradients gradients(const ReducedWindow& window) const {
    const std::span<const at::Tensor> all = strategy_.gradients();
    ScaledGradients gradients{{all.begin(), all.end()}, divisor_of(window.sums, precision_.loss_scale())};
    for (std::size_t i = 0; i < all.size() && window.optim_idx != kAllOptimizers; ++i) {
      if (std::cmp_not_equal(optimizer_.owners({})[i], window.optim_idx)) {
        gradients.values[i].reset();
      }
    }
    return gradients;
  }

  /// Each parameter's noise is drawn whole, so that the noise is the same on every rank and under any sharding.
  void add_noise(const ScaledGradients& gradients, std::int64_t update) const {
    const GradNoise& noise = options_.grad_noise;
    if (noise.scale == 0 || optimizer_.needs_closure()) {
      return;
    }
    const torch::NoGradGuard no_grad;
    const std::vector<at::Tensor>& grads = gradients.values;
    const std::int64_t stage = (update / noise.interval) + 1;
    const at::Tensor deviation = gradients.divisor * (noise.scale / std::pow(stage, noise.decay));
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (!grads[i].defined() || grads[i].numel() == 0) {
        continue;
      }
      at::Generator generator = default_generator(grads[i].device()).clone();
      generator.set_current_seed(derive_seed(options_.seed, Draw::noise, update, static_cast<std::int64_t>(i)));
      const FlatSlice slice = strategy_.slice(i).value_or(FlatSlice{grads[i].sizes().vec()});
      const at::Tensor whole = at::randn({c10::multiply_integers(slice.shape)}, generator, grads[i].options());
      grads[i].addcmul_(whole.narrow(0, slice.begin, grads[i].numel()).view(grads[i].sizes()),
                        deviation.to(whole.options()));
    }
  }

  /// Collective. Gradient clipping: finds the norm of the whole gradient, and from it the factor that the optimizer
  /// will apply, and whether anything has overflowed.
  StepDecision clip(const ScaledGradients& gradients, const ReducedWindow& window, PendingStep& step) const {
    const torch::NoGradGuard no_grad;
    std::vector<at::Tensor> used;
    for (std::size_t i = 0; i < gradients.values.size(); ++i) {
      if (const at::Tensor& grad = gradients.values[i]; grad.defined() && (grad.numel() > 0 || strategy_.slice(i))) {
        used.push_back(grad);
        step.used.push_back(i);
      }
    }
    // `used` is empty on all ranks or on none, and a rank without a batch has to fail with the other ranks.
    if (used.empty() && !communicator_.all_reduce_and(!window.expects_gradient, Topic::window)) {
      throw Error(concat("the loss of ", window.expects_gradient ? step.outputs.describe() : "another rank's batch",
                         " gave no parameter of ",
                         window.optim_idx == kAllOptimizers ? "the model" : concat("optimizer ", window.optim_idx),
                         " a gradient: register the modules that compute it"));
    }
    const double p = options_.grad_clip_type;
    if (used.empty()) {
      used.push_back(at::zeros({1}, device_));
    }
    const at::Tensor norms = strategy_.all_reduce_norms(norms_of(std::move(used), p), p);
    const at::Tensor scaled_norm = at::linalg_vector_norm(norms, p);
    const at::Tensor norm = scaled_norm / gradients.divisor;
    Readback& numbers = step.outputs.numbers();
    step.losses_slot = numbers.add(window.sums.losses);
    step.weight_slot = numbers.add(window.sums.weight);
    step.grad_norm_slot = numbers.add(norm);
    step.first_norm_slot = numbers.add_all(norms);

    at::Tensor divisor = gradients.divisor;
    if (options_.grad_clip > 0 && !optimizer_.needs_closure()) {
      divisor = divisor * ((norm + 1e-6) / options_.grad_clip).clamp_min(1);
    }
    const at::Tensor poison = window.sums.losses * 0;  // NaN if any batch's loss was not finite
    step.skip = (norm * poison).isnan().to(at::kFloat);
    return {.grad_scale = divisor.to(at::kFloat),
            .overflow = (scaled_norm * poison).isnan().logical_and_(window.sums.weight).to(at::kFloat),
            .skip = step.skip};
  }

  /// Collective. Queues the optimizer's step, which the device skips if it must, and then moves the loss scale.
  void step(const ScaledGradients& gradients, const StepDecision& decision, const Schedule& schedule,
            std::function<Objective()> closure) {
    const torch::NoGradGuard no_grad;
    if (const auto first = std::ranges::find_if(gradients.values, &at::Tensor::defined);
        first != gradients.values.end()) {
      // An optimizer that is offloaded to the host has to wait for the decision.
      const at::Device place = first->device();
      optimizer_.step({gradients.values, schedule.rates, decision.grad_scale.to(place), decision.skip.to(place),
                       schedule.momenta, std::move(closure)});
    }
    strategy_.after_step();
    buffers_.restore_if(decision.skip);
    if (precision_.loss_scale().defined()) {
      precision_.update_scale(decision.overflow);
    }
  }

  /// For a window that the host knows to be cancelled or without weight.
  void skip(const ReducedWindow& window, PendingStep& step) {
    step.cancelled = window.sums.cancelled.empty() ? "its weight is zero" : window.sums.cancelled;
    buffers_.restore();
  }

  /// Frees the gradients, and starts the copy of the outcome to the host.
  void end_step(PendingStep& step) {
    strategy_.zero_grad();
    clock_.enter(nullptr);
    step.outputs.numbers().send();
    const std::optional<GpuMemory> memory = options_.reset_gpu_cache ? gpu_memory(device_) : std::nullopt;
    if (memory && static_cast<double>(memory->reserved) > cache_limit_) {
      empty_gpu_cache(device_);
    }
  }

 private:
  Strategy& strategy_;
  AnyOptimizer& optimizer_;
  const Precision& precision_;
  BufferSnapshot& buffers_;
  PhaseClock& clock_;
  const FitOptions& options_;
  Communicator communicator_;
  at::Device device_;
  double cache_limit_;  // in bytes
};

}  // namespace etude::detail
