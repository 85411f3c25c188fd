// Gradient accumulation: forward and backward over the micro-batches of one update, and their all-reduce.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/cuda/memory.hpp"
#include "etude/core/detail/cuda/rnn_dropout.hpp"
#include "etude/core/detail/segment_host.hpp"
#include "etude/loop/bind/components.hpp"
#include "etude/loop/guard/module_guard.hpp"
#include "etude/loop/metrics/unreadable.hpp"
#include "etude/loop/resume/packing.hpp"
#include "etude/loop/update/batch_prefetcher.hpp"
#include "etude/loop/update/loss_terms.hpp"
#include "etude/loop/update/optimizer_schedules.hpp"
#include "etude/loop/update/pending_step.hpp"
#include "etude/loop/update/reference_weight.hpp"

namespace etude::detail {

struct AccumulatorOptions {
  std::int64_t accum_grad = 1;
  std::int64_t optimizers = 1;
  /// Whether the optimizer may ask to run the window's batches again, as L-BFGS does.
  bool needs_closure = false;
  GraphOptions graphs{};
  /// Seeds the generators for the batch at this place in the epoch.
  std::function<void(std::int64_t)> seed{};
  std::function<void(const Notice&)> tell{};
};

/// An update applies the gradient of sum(weight x loss) / sum(weight), whose divisor is known only at the end. So
/// backward runs on loss x weight / reference, and the optimizer divides by the rest. Loss terms have their divisors
/// from the start, so they need no reference, and the window's weight is 1.
class GradientAccumulator {
 public:
  GradientAccumulator(Strategy& strategy, const Precision& precision, const World& world, ModuleGuard& guard,
                      const UnreadableUtterances& unreadable, PhaseClock& clock, ReferenceWeight& reference,
                      AccumulatorOptions options)
      : strategy_(strategy),
        precision_(precision),
        communicator_(world),
        device_(world.device()),
        guard_(guard),
        unreadable_(unreadable),
        clock_(clock),
        reference_(reference),
        options_(std::move(options)),
        segments_{.options = options_.graphs,
                  .device = device_,
                  .weights_move = strategy.traits().weights_move,
                  .tell = options_.tell},
        outputs_(device_) {}

  void begin_window() {
    own_ = {};
    reference_before_ = reference_.value;
    outputs_ = BatchOutputs(device_);
    term_totals_.clear();
    optim_idx_.reset();
    kept_.clear();
    expects_gradient_ = false;
    guard_.buffers().take();
  }

  /// Collective. For a model with loss terms, call it next, with the batches that this rank has for the window.
  void all_reduce_term_weights(const std::vector<BatchInfo>& window) {
    term_totals_ = detail::all_reduce_term_weights(window, strategy_.traits().stop_with_shortest, communicator_);
  }

  /// How many micro-batches this rank has put into the window.
  std::int64_t micro_batches() const { return own_.batches; }

  /// Adds one micro-batch's gradient. Once the window has run out of memory, its other batches are only counted.
  void accumulate(MicroBatch batch, std::int64_t update) {
    unreadable_.require_allowed(batch.info.unreadable);
    ++own_.batches;
    if (!own_.cancelled.empty() || batch.info.empty) {
      outputs_.add(std::move(batch.info));
    } else {
      try {
        forward_and_backward(batch, update);
      } catch (const std::exception& error) {
        const CommBackend* backend = backend_of(communicator_.world());
        if (!is_out_of_memory(error) || (backend != nullptr && backend->failing())) {
          throw;
        }
        recover_from_out_of_memory(batch.info, message_of(error));
      }
    }
    offer_no_reference();
  }

  /// Collective. Ends the window, and has the strategy sum it over the ranks. `stopping` says that this rank has been
  /// asked to stop. If that has cut any rank's window short, nothing is given, and the window leaves no trace.
  std::optional<ReducedWindow> all_reduce(std::int64_t update, bool stopping) {
    const bool cut = stopping && own_.batches < options_.accum_grad;
    if (cut) {
      own_.cancelled = "the run has been cancelled";
    }
    set_activity(communicator_.world(), "the step of update ", update);
    clock_.enter(&Timing::backward);  // waiting for the other ranks' gradients
    offer_no_reference();
    all_gather_optim_idx();
    AccumulationWindow sums = all_reduce_sums();
    if (!sums.cancelled.empty() && !communicator_.all_reduce_and(!cut, Topic::control)) {
      strategy_.zero_grad();
      guard_.buffers().restore();
      reference_.value = reference_before_;
      clock_.enter(nullptr);
      return std::nullopt;
    }
    const double unit = term_totals_.empty() ? reference_.value : 0;
    reference_.advance();
    return ReducedWindow{std::move(sums), optim_idx_.value_or(kAllOptimizers), std::move(outputs_), unit,
                         expects_gradient_};
  }

  /// The closure for an optimizer such as L-BFGS, and otherwise empty. The first call gives the known loss and
  /// gradients, and each further call is collective and runs the window's batches again.
  std::function<Objective()> closure(const ReducedWindow& window) {
    if (!options_.needs_closure) {
      return {};
    }
    return [this, sums = window.sums, batches = std::exchange(kept_, {}), again = false]() mutable {
      return objective_of(std::exchange(again, true) ? run_again(batches) : sums);
    };
  }

 private:
  at::Tensor scalar(double value) const { return at::scalar_tensor(value, at::device(device_).dtype(at::kDouble)); }

  void forward_and_backward(const MicroBatch& batch, std::int64_t update) {
    set_activity(communicator_.world(), "forward, in update ", update);
    clock_.enter(&Timing::forward);
    BatchInfo info = batch.info;
    const ScopedValue noting(BatchInfo::in_forward, &info);
    const StepOutput output = forward(batch);
    guard_.check(ModuleGuard::Editor::model);
    set_activity(communicator_.world(), "backward, in update ", update);
    clock_.enter(&Timing::backward);
    backward(output, info);
    guard_.accept();
    clock_.enter(nullptr);
    if (options_.needs_closure) {
      kept_.emplace_back(batch).info = info;
    }
    outputs_.add(std::move(info), output);
    choose_optimizer(output.optim_idx.value_or(kAllOptimizers), batch.info.index);
  }

  /// After an OOM the update is skipped, on all ranks, and training goes on with the next.
  void recover_from_out_of_memory(const BatchInfo& batch, const std::string& message) {
    own_.cancelled = concat("batch ", batch.index + 1, " ran out of memory: ", message.substr(0, message.find('\n')));
    clock_.enter(nullptr);
    strategy_.zero_grad();
    if (segments_.graphs && !segments_.options.required) {
      segments_.end_graphs("memory has run out");
    }
    empty_gpu_cache(device_);
    outputs_.add(batch);
  }

  StepOutput forward(const MicroBatch& batch) {
    ++segments_.batch;
    const ScopedValue hosting(SegmentHost::current, &segments_);
    const LayerwiseRnnDropout rnn_dropout(device_);
    options_.seed(batch.info.index);
    return precision_.forward(device_, batch.forward);
  }

  void backward(const StepOutput& output, const BatchInfo& batch) {
    if (!term_totals_.empty() || !output.terms.empty()) {
      if (output.loss.defined()) {
        throw Error(concat("the model has returned a loss for ", batch.describe(),
                           ", in an update with loss terms: make that loss one of the terms"));
      }
      if (const at::Tensor share = share_of_loss(output, batch, term_totals_); share.defined()) {
        add_gradient(for_backward(share, batch), scalar(1), {});
      }
      return;
    }
    std::optional<double> weight = known_weight(output, batch);
    if (!weight && reference_.value == 0) {
      weight = checked_weight(output.weight.value(), batch);  // the run's one wait for a weight that is on the device
    }
    if (weight == 0) {
      return;
    }
    const at::Tensor loss = for_backward(output.loss, batch);
    if (weight) {
      if (reference_.value == 0) {
        all_gather_reference(*weight);
      }
      host_weight_ += *weight / reference_.value;
      add_gradient(loss, scalar(*weight / reference_.value), {});
      return;
    }
    // A negative weight makes the device skip the update, and the host refuses it once it has read it.
    const at::Tensor factor = output.weight.tensor().detach().to(device_, at::kDouble).squeeze() / reference_.value;
    factor.masked_fill_(factor < 0, NAN);
    own_.weight = own_.weight.defined() ? own_.weight + factor : factor;
    // Without weight, the loss and its gradients may be 0/0. Alone in its window, such a batch is skipped anyway.
    add_gradient(loss, factor, options_.accum_grad * communicator_.size() > 1 ? factor != 0 : at::Tensor());
  }

  /// A batch in which layer drop has skipped all that is trained counts as any other, and gives no gradient.
  at::Tensor for_backward(const at::Tensor& loss, const BatchInfo& batch) {
    require_scalar(loss, "loss", batch);
    if (!loss.requires_grad() && !batch.may_lack_gradient) {
      throw Error(concat("the loss for ", batch.describe(),
                         " has no gradient: compute it from the model's parameters, without detach(), item() or "
                         "NoGradGuard"));
    }
    expects_gradient_ = expects_gradient_ || !batch.skipped_layer;
    return loss.requires_grad() ? loss : loss.detach().requires_grad_();
  }

  /// Backward on loss x factor, with loss scaling under fp16.
  void add_gradient(const at::Tensor& loss, at::Tensor factor, const at::Tensor& keep) {
    at::Tensor value = loss.detach().to(device_, at::kDouble).squeeze();
    if (keep.defined()) {
      value = value.where(keep, 0);
    }
    own_.losses = own_.losses.defined() ? own_.losses.addcmul(value, factor) : value * factor;
    if (const at::Tensor scale = precision_.loss_scale(); scale.defined()) {
      factor = factor * scale;
    }
    strategy_.backward({loss, factor.to(loss.options()).view(loss.sizes()), keep, own_.batches == options_.accum_grad});
  }

  /// Each rank offers its first weight, or 0 if it has had none, before it sends any gradient.
  void all_gather_reference(double own) {
    const std::vector<nlohmann::json> all = communicator_.all_gather_object(own, Topic::reference);
    const auto first = std::ranges::find_if(all, [](const nlohmann::json& weight) { return weight.get<double>() > 0; });
    reference_.value = first != all.end() ? ReferenceWeight::near(first->get<double>()) : 1;
  }

  /// For a rank whose first batch had no backward, or that has no batch.
  void offer_no_reference() {
    if (reference_.value == 0 && communicator_.size() > 1 && term_totals_.empty()) {
      all_gather_reference(0);
    }
  }

  AccumulationWindow all_reduce_sums() {
    const torch::NoGradGuard no_grad;
    if (own_.losses.defined()) {
      own_.weight =
          own_.weight.defined() ? own_.weight + host_weight_ : scalar(term_totals_.empty() ? host_weight_ : 1);
    }
    host_weight_ = 0;
    own_.max_local_batches = own_.batches;
    AccumulationWindow all = strategy_.all_reduce(own_);
    if (all.weight.defined() && !term_totals_.empty()) {
      all.weight = scalar(1);
    }
    return all;
  }

  /// `batch` is the place of the batch that has chosen the optimizer, or negative for another rank's batch.
  void choose_optimizer(std::int64_t optim_idx, std::int64_t batch) {
    if (optim_idx < kAllOptimizers || optim_idx >= options_.optimizers) {
      throw Error(concat("the model's optim_idx for batch ", batch + 1, " is ", optim_idx,
                         ", but the optimizers count from 0 to ", options_.optimizers - 1,
                         ": give the trainer an etude::Optimizers with more"));
    }
    if (options_.optimizers > 1 && std::exchange(optim_idx_, optim_idx).value_or(optim_idx) != optim_idx) {
      throw Error(concat("the batches of one update have different optim_idx", batch < 0 ? " on different ranks" : "",
                         ": choose it by the count that set_num_updates is given"));
    }
  }

  void all_gather_optim_idx() {
    if (options_.optimizers == 1) {
      return;
    }
    for (const nlohmann::json& theirs : communicator_.all_gather_object(pack(optim_idx_), Topic::batch)) {
      if (!theirs.is_null()) {
        choose_optimizer(theirs, -1);
      }
    }
  }

  AccumulationWindow run_again(const std::vector<MicroBatch>& batches) {
    strategy_.zero_grad();
    guard_.buffers().restore();  // so that the update counts once in their statistics
    own_ = {};
    for (const MicroBatch& batch : batches) {
      const at::AutoGradMode with_grad(true);
      ++own_.batches;
      backward(forward(batch), batch.info);
    }
    return all_reduce_sums();
  }

  Objective objective_of(const AccumulationWindow& sums) {
    Objective objective{(sums.losses / sums.weight).item<double>()};
    if (!std::isfinite(objective.loss)) {
      throw Error("L-BFGS has tried weights at which the loss is not finite: lower lr, or search with strong_wolfe");
    }
    const at::Tensor divisor = divisor_of(sums, precision_.loss_scale());
    for (const at::Tensor& grad : strategy_.gradients()) {
      objective.grads.push_back(grad.defined() ? grad / divisor.to(grad.dtype()) : grad);
    }
    return objective;
  }

  Strategy& strategy_;
  const Precision& precision_;
  Communicator communicator_;
  at::Device device_;
  ModuleGuard& guard_;
  const UnreadableUtterances& unreadable_;
  PhaseClock& clock_;
  ReferenceWeight& reference_;
  AccumulatorOptions options_;
  SegmentHost segments_;

  // The window under way. Until it ends, the part of its weight that the host knows is kept apart.
  AccumulationWindow own_;
  double host_weight_ = 0;
  double reference_before_ = 0;
  bool expects_gradient_ = false;
  TermWeights term_totals_;
  BatchOutputs outputs_;
  std::optional<std::int64_t> optim_idx_;
  std::vector<MicroBatch> kept_;  // for the closure
};

}  // namespace etude::detail
