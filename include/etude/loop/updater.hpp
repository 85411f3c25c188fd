// One optimizer update: forward and backward over a window of batches, then the step.
#pragma once

#include <cmath>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "etude/core/segment_host.hpp"
#include "etude/cuda/memory.hpp"
#include "etude/cuda/rnn_dropout.hpp"
#include "etude/loop/buffer_snapshot.hpp"
#include "etude/loop/grad_noise.hpp"
#include "etude/loop/packing.hpp"
#include "etude/loop/phase_clock.hpp"
#include "etude/loop/start.hpp"
#include "etude/loop/verdict.hpp"

namespace etude::detail {

/// The update applies the gradient of sum(weight x loss) / sum(weight), whose divisor is known only at the end. So
/// backward runs on loss x weight / reference, and the optimizer divides by the rest. The reference is a power of two
/// near the first weight seen: it changes no bit in fp32, and keeps fp16 gradients in range.
class Updater {
 public:
  Updater(Team& team, const FitOptions& options, PhaseClock& clock)
      : team_(team),
        options_(options),
        clock_(clock),
        device_(team.world.device()),
        engine_(start_engine(team)),
        buffers_(team.module.buffers()),
        cache_(device_, options.gpu_cache_limit),
        segments_{.options = options.graphs,
                  .device = device_,
                  .weights_move = engine_.traits().weights_move,
                  .tell = [&team](const Notice& notice) { team.mail.tell(notice); }} {}

  void fields(const auto& visit) { visit("reference_weight", reference_); }

  void begin() {
    verdict_ = std::make_unique<Verdict>(device_);
    own_ = {};
    optim_idx_.reset();
    buffers_.take();
  }

  /// Undoes what the window's forward passes have done to the buffers.
  void restore_buffers() { buffers_.restore(); }

  /// The batches that this rank has put into the window.
  std::int64_t taken() const { return own_.batches; }

  /// Adds one batch's gradient. Once the window has run out of memory, its other batches are only noted.
  void accumulate(BatchNote note, const std::function<StepOutput()>& step, std::int64_t update) {
    ++own_.batches;
    if (own_.cancelled.empty() && !note.empty) {
      try {
        doing(team_.world, "forward, in update ", update);
        clock_.enter(&Timing::forward);
        const StepOutput output = forward(step);
        doing(team_.world, "backward, in update ", update);
        clock_.enter(&Timing::backward);
        backward(output, note);
        clock_.enter(nullptr);
        verdict_->tally().add(note, output);
        choose(output.optim_idx.value_or(kAllOptimizers), note.index);
        if (team_.optimizer.needs_closure()) {
          steps_.emplace_back(note, step);
        }
        settle_reference();
        return;
      } catch (const std::exception& error) {
        if (!is_out_of_memory(error) || (peers_of(team_.world) != nullptr && peers_of(team_.world)->failing())) {
          throw;
        }
        const std::string message = message_of(error);
        own_.cancelled =
            concat("batch ", note.index + 1, " ran out of memory: ", message.substr(0, message.find('\n')));
      }
      clock_.enter(nullptr);
      engine_.drop_gradients();
      cache_.release();
    }
    verdict_->tally().add(std::move(note));
    settle_reference();
  }

  /// Queues the step, which the device skips if it must, and returns without its outcome. `window` gets the sums over
  /// all ranks.
  std::unique_ptr<Verdict> finish(const Schedule& schedule, std::int64_t update, Window& window) {
    const torch::NoGradGuard no_grad;
    doing(team_.world, "the step of update ", update);
    clock_.enter(&Timing::backward);  // waiting for the other ranks' gradients
    settle_reference();
    agree_on_optimizer();
    window = close();
    clock_.enter(&Timing::optimizer);
    const at::Tensor scale = team_.precision.loss_scale();
    if (scale.defined()) {
      verdict_->note_loss_scale(scale);
    }
    if (window.cancelled.empty() && window.weight.defined()) {
      step(schedule, window, scale, update);
    } else {
      verdict_->cancel(window.cancelled.empty() ? "its weight is zero" : window.cancelled);
      buffers_.restore();
    }
    engine_.drop_gradients();
    steps_.clear();
    clock_.enter(nullptr);
    verdict_->tally().numbers().send();
    if (options_.reset_gpu_cache) {
      cache_.trim();
    }
    return std::move(verdict_);
  }

 private:
  at::Tensor scalar(double value) const { return at::scalar_tensor(value, at::device(device_).dtype(at::kDouble)); }

  StepOutput forward(Step step) {
    ++segments_.batch;
    const Lend hosting(SegmentHost::current, &segments_);
    const LayerwiseRnnDropout rnn_dropout(device_);
    return team_.precision.forward(device_, step);
  }

  /// Each rank offers its first weight, or 0 if it has had none, before it sends any gradient.
  void agree_on_reference(double own) {
    const std::vector<nlohmann::json> all = gather(team_.world, Topic::reference, own);
    const auto first = std::ranges::find_if(all, [](const nlohmann::json& weight) { return weight.get<double>() > 0; });
    reference_ = first != all.end() ? std::exp2(std::round(std::log2(first->get<double>()))) : 1;
  }

  /// For a rank whose first batch had no backward, or that has no batch.
  void settle_reference() {
    if (reference_ == 0 && team_.world.size() > 1) {
      agree_on_reference(0);
    }
  }

  void backward(const StepOutput& output, const BatchNote& note) {
    std::optional<double> weight = known_weight(output, note);
    if (!weight && reference_ == 0) {
      weight = checked_weight(output.weight.value(), note);  // the run's one wait for a weight that is on the device
    }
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
      agree_on_reference(*weight);
    }
    at::Tensor loss = output.loss.detach().to(device_, at::kDouble).squeeze();
    at::Tensor factor;
    at::Tensor keep;
    if (weight) {
      host_weight_ += *weight / reference_;
      factor = scalar(*weight / reference_);
    } else {
      // A negative weight makes the device skip the update, and the host refuses it once it has read it.
      factor = output.weight.tensor().detach().to(device_, at::kDouble).squeeze() / reference_;
      factor.masked_fill_(factor < 0, NAN);
      own_.weight = own_.weight.defined() ? own_.weight + factor : factor;
      // Without weight, the loss and its gradients may be 0/0. Alone in its window, such a batch is skipped anyway.
      if (options_.accum_grad * team_.world.size() > 1) {
        keep = factor != 0;
        loss = loss.where(keep, 0);
      }
    }
    own_.losses = own_.losses.defined() ? own_.losses.addcmul(loss, factor) : loss * factor;
    if (const at::Tensor scale = team_.precision.loss_scale(); scale.defined()) {
      factor = factor * scale;
    }
    engine_.backward(output.loss, factor.to(output.loss.options()).view(output.loss.sizes()), keep,
                     /*last=*/own_.batches == options_.accum_grad);
  }

  Window close() {
    if (own_.losses.defined()) {
      own_.weight = own_.weight.defined() ? own_.weight + host_weight_ : scalar(host_weight_);
    }
    host_weight_ = 0;
    own_.turns = own_.batches;
    return engine_.close(own_);
  }

  /// `batch` is the place of the one that has named it, or negative for another rank's.
  void choose(std::int64_t optim_idx, std::int64_t batch) {
    if (optim_idx < kAllOptimizers || optim_idx >= team_.roster.size()) {
      throw Error(concat("the model's optim_idx for batch ", batch + 1, " is ", optim_idx,
                         ", but the optimizers count ", "from 0 to ", team_.roster.size() - 1,
                         ": give the trainer an etude::Optimizers with more"));
    }
    if (team_.roster.size() > 1 && std::exchange(optim_idx_, optim_idx).value_or(optim_idx) != optim_idx) {
      throw Error(concat("the batches of one update have different optim_idx", batch < 0 ? " on different ranks" : "",
                         ": choose it by the count that set_num_updates is given"));
    }
  }

  void agree_on_optimizer() {
    if (team_.roster.size() > 1) {
      for (const nlohmann::json& theirs : gather(team_.world, Topic::batch, pack(optim_idx_))) {
        theirs.is_null() ? void() : choose(theirs, -1);
      }
    }
    verdict_->optim_idx = optim_idx_.value_or(kAllOptimizers);
  }

  /// The engine's gradients, or a copy in `chosen` without those of the optimizers that sit this update out.
  std::span<const at::Tensor> gradients(std::vector<at::Tensor>& chosen) const {
    const std::span<const at::Tensor> all = engine_.gradients();
    if (verdict_->optim_idx == kAllOptimizers) {
      return all;
    }
    for (std::size_t i = 0; i < all.size(); ++i) {
      chosen.push_back(std::cmp_equal(team_.optimizer.owners({})[i], verdict_->optim_idx) ? all[i] : at::Tensor());
    }
    return chosen;
  }

  /// The closure. All ranks call it equally often, since they get the same values from it.
  Objective evaluate(Window window, const at::Tensor& scale, bool again) {
    if (again) {
      engine_.drop_gradients();
      buffers_.restore();  // so that the update counts once in their statistics
      own_ = {};
      for (const auto& [note, step] : steps_) {
        const at::AutoGradMode with_grad(true);
        ++own_.batches;
        backward(forward(step), note);
      }
      window = close();
    }
    Objective objective{(window.losses / window.weight).item<double>()};
    if (!std::isfinite(objective.loss)) {
      throw Error("L-BFGS has tried weights at which the loss is not finite: lower lr, or search with strong_wolfe");
    }
    for (const at::Tensor& grad : engine_.gradients()) {
      objective.grads.push_back(grad.defined() ? grad / divisor_of(window, scale).to(grad.dtype()) : grad);
    }
    return objective;
  }

  static at::Tensor divisor_of(const Window& window, const at::Tensor& scale) {
    return scale.defined() ? window.weight * scale : window.weight;
  }

  void step(const Schedule& schedule, const Window& window, const at::Tensor& scale, std::int64_t update) {
    std::vector<at::Tensor> chosen;
    const std::span<const at::Tensor> grads = gradients(chosen);
    const at::Tensor divisor = divisor_of(window, scale);
    const bool exact = team_.optimizer.needs_closure();
    if (options_.grad_noise.scale > 0 && !exact) {
      add_noise(grads, engine_, divisor, options_, update);
    }
    const Verdict::Decision decision =
        verdict_->decide(engine_, grads, window, divisor, exact ? 0 : options_.grad_clip, options_.grad_clip_type);
    // An optimizer that is offloaded to the host has to wait for the verdict.
    const at::Device place = std::ranges::find_if(grads, &at::Tensor::defined)->device();
    OptimizerStep step{grads, schedule.rates, decision.grad_scale.to(place), decision.skip.to(place), schedule.momenta};
    if (exact) {
      step.closure = [&, again = false]() mutable { return evaluate(window, scale, std::exchange(again, true)); };
    }
    team_.optimizer.step(step);
    engine_.refresh_weights();
    buffers_.restore_if(decision.skip);
    if (scale.defined()) {
      team_.precision.update_scale(decision.overflow);
    }
  }

  Team& team_;
  const FitOptions& options_;
  PhaseClock& clock_;
  at::Device device_;
  Engine& engine_;
  BufferSnapshot buffers_;
  GpuCache cache_;
  SegmentHost segments_;
  double reference_ = 0;

  // The window under way. Until it closes, the part of its weight that the host knows is kept apart.
  std::unique_ptr<Verdict> verdict_;
  Window own_;
  double host_weight_ = 0;
  std::optional<std::int64_t> optim_idx_;
  std::vector<std::pair<BatchNote, std::function<StepOutput()>>> steps_;  // for a closure
};

}  // namespace etude::detail
