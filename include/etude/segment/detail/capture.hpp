// A segment's forward and backward for one shape, as a pair of graphs.
#pragma once

#include <c10/core/AutogradState.h>

#include "etude/core/autocast.hpp"
#include "etude/core/detail/cuda/graph.hpp"
#include "etude/kernels/detail/dropout_keys.hpp"
#include "etude/segment/detail/capture_checker.hpp"
#include "etude/segment/detail/copies.hpp"
#include "etude/segment/detail/gradient_slots.hpp"
#include "etude/segment/detail/node.hpp"
#include "etude/segment/detail/replay.hpp"

namespace etude::detail {

inline Tensors without_names(const NamedTensors& named) {
  Tensors tensors(named.size());
  std::ranges::transform(named, tensors.begin(), &NamedTensors::value_type::second);
  return tensors;
}

/// A module's tensors, listed once.
struct SegmentState {
  SegmentState(const ModuleView& module, at::Device where)
      : device(where), parameters(without_names(module.parameters())), buffers(module.buffers()) {}

  at::Device device;
  Tensors parameters;
  NamedTensors buffers;
  /// What else the segment may read.
  Tensors constants{};

  /// The properties of these tensors that a graph has fixed.
  std::vector<std::pair<const void*, bool>> places() const {
    std::vector<std::pair<const void*, bool>> all;
    for (const at::Tensor& tensor : joined(parameters, without_names(buffers))) {
      all.emplace_back(tensor.has_storage() ? tensor.const_data_ptr() : nullptr, tensor.requires_grad());
    }
    return all;
  }
};

/// While this guard lives, running the segment has no effect on the buffers, the generators, or the step's own graph.
class SideEffectGuard {
 public:
  explicit SideEffectGuard(const SegmentState& state) : state_(state), before_(state.device, state.buffers) {
    // A weight's accumulator remembers the stream that it was made on, and would draw that stream into a capture.
    for (const at::Tensor& weight : state.parameters) {
      accumulators_.push_back(torch::autograd::impl::try_get_grad_accumulator(weight));
      set_accumulator(weight, NodePointer());
    }
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  }

  SideEffectGuard(const SideEffectGuard&) = delete;
  SideEffectGuard& operator=(const SideEffectGuard&) = delete;

  ~SideEffectGuard() {
    c10::AutogradState::get_tls_state().set_multithreading_enabled(had_threads_);
    for (std::size_t i = 0; i < accumulators_.size(); ++i) {
      set_accumulator(state_.parameters[i], accumulators_[i]);
    }
    rewind();
  }

  void rewind() const { before_.restore(); }

  Tensors backward(const Tensors& results, const Tensors& seeds, const Tensors& leaves) const {
    const Autocast off(state_.device, at::kFloat);
    return gradients_of(results, seeds, leaves);
  }

 private:
  using NodePointer = decltype(torch::autograd::Edge::function);

  template <class Pointer>
  static void set_accumulator(const at::Tensor& weight, const Pointer& node) {
    if constexpr (requires { typename Pointer::weak_type; }) {
      torch::autograd::impl::set_grad_accumulator(weight, node);
    } else {
      torch::autograd::impl::set_grad_accumulator(weight,
                                                  c10::weak_intrusive_ptr<typename Pointer::element_type>(node));
    }
  }

  const SegmentState& state_;
  ReplayState before_;
  std::vector<NodePointer> accumulators_;
  bool had_threads_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
  UncachedCasts uncached_;
  ScopedValue<Wrapper> inside_{running_wrapper, Wrapper::graphed};
};

/// Arguments and results are copied, and gradients are lent, so no caller holds memory that a replay writes.
class Capture {
 public:
  /// Uses `slots` if the slots are for the same weights, and otherwise replaces them.
  Capture(const Segment& segment, const Tensors& arguments, const SegmentState& state, GraphPool& pool,
          std::shared_ptr<const GradientSlots>& slots)
      : inputs_(clones_of(arguments)) {
    const SideEffectGuard guard(state);
    Tensors weights;
    pool.warm_up([&] {
      // The second pass shows what the first pass has left behind, such as a cached tensor.
      for (int pass = 0; pass < 2; ++pass) {
        const at::Tensor any_key = at::zeros({1}, at::device(state.device).dtype(at::kLong));
        const kernels::KeyTable counting(any_key);
        weights = check_segment(segment, leaves_like(arguments), any_key, state, guard);
        keys_ = any_key.new_zeros({counting.calls()});
      }
    });
    if (!slots || !std::ranges::equal(weights, slots->weights(), &at::Tensor::is_same)) {
      slots = std::make_shared<GradientSlots>(weights);
    }
    slots_ = slots;
    const auto places = state.places();
    record(segment, leaves_like(arguments), pool, guard);
    if (state.places() != places) {
      refuse_capture("it gives a buffer or a parameter new memory on each call: write to it in place");
    }
  }

  const Tensors& weights() const { return slots_->weights(); }

  /// Whether a result has a gradient.
  bool differentiable(std::size_t result) const { return seeds_[result].defined(); }

  Tensors forward(const Tensors& arguments) const {
    const torch::NoGradGuard no_grad;
    copy_all(inputs_, arguments);
    if (keys_.numel() > 0) {
      kernels::draw_keys(keys_);
    }
    forward_();
    return clones_of(outputs_);
  }

  /// From a gradient for each result to a gradient for each argument and weight. Any gradient may be undefined.
  Tensors backward(const Tensors& grads) const {
    const torch::NoGradGuard no_grad;
    for (std::size_t i = 0; i < seeds_.size(); ++i) {
      if (differentiable(i) && std::exchange(seeded_[i], grads[i].defined() ? 1 : 0) != 0 && !grads[i].defined()) {
        seeds_[i].zero_();
      }
    }
    copy_all(seeds_, grads);
    slots_->reclaim();
    backward_();
    Tensors all = joined(clones_of(input_grads_), slots_->lend());
    // A zero is not the same as no gradient: the optimizer would decay that weight.
    for (std::size_t leaf = 0; leaf < all.size(); ++leaf) {
      if (std::ranges::none_of(fed_by_[leaf], [&](std::size_t result) { return grads[result].defined(); })) {
        all[leaf].reset();
      }
    }
    return all;
  }

 private:
  Tensors leaves_like(const Tensors& arguments) const {
    Tensors leaves(inputs_.size());
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      leaves[i] = inputs_[i].variable_data().requires_grad_(arguments[i].requires_grad());
    }
    return leaves;
  }

  static Tensors seeds_for(Tensors results) {
    for (at::Tensor& result : results) {
      result = result.requires_grad() ? at::zeros_like(result) : at::Tensor();
    }
    return results;
  }

  /// Gives the weights that the segment trains.
  static Tensors check_segment(const Segment& segment, const Tensors& leaves, const at::Tensor& keys,
                               const SegmentState& state, const SideEffectGuard& guard) {
    const at::Tensor host_draws = default_generator(at::kCPU).get_state();
    Tensors weights;
    {
      CaptureChecker check_segment(state.device,
                                   joined(joined(leaves, state.parameters), joined({keys}, state.constants)),
                                   without_names(state.buffers));
      const std::uint64_t start = at::sequence_number::peek();
      const Tensors results = segment(leaves);
      check_segment.end_forward(results);
      weights = GraphLeaves(results, start, "etude::graphed").weights(leaves);
      for (const at::Tensor& grad : guard.backward(results, seeds_for(results), joined(leaves, weights))) {
        if (grad.defined() && grad.layout() != at::kStrided) {
          refuse_capture("it has a sparse gradient: make that layer dense, or call it outside the segment");
        }
      }
      if (std::ranges::any_of(results, [&](const at::Tensor& result) { return result.device() != state.device; })) {
        refuse_capture("one of its results is on the host: compute that outside it");
      }
    }
    if (!state.device.is_cpu() && !host_draws.equal(default_generator(at::kCPU).get_state())) {
      refuse_capture("it draws random numbers on the host, as layer drop does: draw them outside, and pass them in");
    }
    return weights;
  }

  void record(const Segment& segment, const Tensors& arguments, GraphPool& pool, const SideEffectGuard& guard) {
    const Tensors leaves = joined(arguments, weights());
    const std::uint64_t start = at::sequence_number::peek();
    Tensors results;
    forward_ = pool.capture([&] {
      const kernels::KeyTable table(keys_);
      results = segment(arguments);
      if (table.calls() != keys_.numel()) {
        refuse_capture("its number of calls to dropout changes: pass what decides that as an argument");
      }
    });
    fed_by_.resize(leaves.size());
    for (std::size_t result = 0; result < results.size(); ++result) {
      outputs_.push_back(results[result].variable_data());
      for (const at::Tensor& leaf : GraphLeaves({results[result]}, start, "etude::graphed").leaves) {
        const auto found = std::ranges::find_if(leaves, [&](const at::Tensor& other) { return other.is_same(leaf); });
        if (found == leaves.end()) {
          refuse_capture("it uses other weights from call to call: pass what decides that as an argument");
        }
        fed_by_[found - leaves.begin()].push_back(result);
      }
    }
    seeds_ = seeds_for(results);
    seeded_.resize(seeds_.size());
    Tensors grads(leaves.size());
    if (std::ranges::any_of(seeds_, &at::Tensor::defined)) {
      slots_->reclaim();
      backward_ = pool.capture([&] {
        grads = guard.backward(results, seeds_, leaves);
        slots_->fill(at::TensorList(grads).slice(arguments.size()));
      });
    }
    input_grads_ = at::TensorList(grads).slice(0, arguments.size()).vec();
    for (std::size_t leaf = 0; leaf < leaves.size(); ++leaf) {
      fed_by_[leaf].resize(grads[leaf].defined() ? fed_by_[leaf].size() : 0);
    }
  }

  Tensors inputs_;
  at::Tensor keys_;  // one for each call of etude's dropout
  Tensors outputs_;
  Tensors seeds_;
  mutable std::vector<std::uint8_t> seeded_;  // whether each seed holds a gradient, and not its zeros
  Tensors input_grads_;
  std::shared_ptr<const GradientSlots> slots_;
  std::vector<std::vector<std::size_t>> fed_by_;  // for each argument and weight, the results that give it a gradient
  std::function<void()> forward_;
  std::function<void()> backward_ = [] {};
};

}  // namespace etude::detail
