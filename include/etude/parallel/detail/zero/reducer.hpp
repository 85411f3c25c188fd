// The all-reduce of DDP, and the reduce-scatter of ZeRO and FSDP: sums the units' gradients while backward runs.
#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

#include "etude/parallel/detail/zero/grad_bucket.hpp"

namespace etude::detail {

/// All ranks must start the same reductions in the same order. If each unit is reduced once in a window, the order is
/// fixed, and no rank waits for another. If units are reduced in each backward, waiting bounds the memory, so the ranks
/// first agree on each reduction.
class Reducer {
 public:
  /// `request`, if given, asks the ranks to agree on which units are ready, which leads to a call to `launch_agreed`.
  Reducer(std::vector<GradBucket> units, const NamedTensors& weights, bool overlap, std::function<void()> request)
      : units_(std::move(units)),
        weights_(weights),
        overlap_(overlap),
        request_(std::move(request)),
        order_(units_.size()),
        awaited_(units_.size()),
        launched_(units_.size()),
        used_(weights.size()) {
    std::iota(order_.rbegin(), order_.rend(), 0);
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      for (const std::size_t index : units_[unit].indices()) {
        torch::autograd::impl::set_post_acc_grad_hooks(weights_[index].second, std::make_unique<Arrival>(*this, unit));
      }
    }
  }
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;

  ~Reducer() {
    for (const GradBucket& unit : units_) {
      for (const std::size_t index : unit.indices()) {
        torch::autograd::impl::set_post_acc_grad_hooks(weights_[index].second, nullptr);
      }
    }
  }

  std::vector<GradBucket>& units() { return units_; }
  const std::vector<GradBucket>& units() const { return units_; }
  /// For each parameter, whether this rank has had a gradient for it in the window.
  const std::vector<std::uint8_t>& used() const { return used_; }
  std::size_t launches() const { return next_; }

  void backward(const at::Tensor& loss, const at::Tensor& factor, const at::Tensor& keep, bool last) {
    keep_ = keep;
    begin(last);
    try {
      advance();
      loss.backward(factor);
      end();
    } catch (...) {
      active_ = false;
      throw;
    }
  }

  /// Under a fixed order: starts the reductions up to that many, whatever their units hold.
  void launch_until(std::size_t count) {
    for (; next_ < std::min(count, request_ ? 0 : units_.size()); ++next_) {
      launch(order_[next_]);
    }
  }

  /// Whether this rank would have the unit reduced now. A rank that is not in backward has only zeros to add.
  bool ready(std::size_t unit) const { return active_ && awaited_[unit] == 0; }

  /// Starts the reductions for which `agreed(unit)` holds, if they have not run in this backward.
  template <class Agreed>
  void launch_agreed(const Agreed& agreed) {
    for (const std::size_t unit : order_) {
      if (launched_[unit] == 0 && agreed(unit)) {
        launch(unit);
        ++next_;
        in_flight_.push_back(unit);
      }
      for (; in_flight_.size() > (overlap_ ? 1 : 0); in_flight_.pop_front()) {
        units_[in_flight_.front()].wait();
      }
    }
    if (next_ == units_.size()) {
      start_over();
      active_ = false;  // this backward's gradients have all arrived
    }
  }

  /// The order in which this rank's last backward completed the units: the best order to fix.
  const std::vector<std::size_t>& arrivals() const { return arrivals_; }
  void set_order(std::vector<std::size_t> order) { order_ = std::move(order); }

  /// Forgets the window.
  void reset() {
    for (GradBucket& unit : units_) {
      unit.reset();
    }
    in_flight_.clear();
    start_over();
    std::ranges::fill(used_, 0);
  }

 private:
  struct Arrival final : torch::autograd::PostAccumulateGradHook {
    Arrival(Reducer& owner, std::size_t own_unit) : reducer(owner), unit(own_unit) {}
    void operator()(const at::Tensor& /*weight*/) override { reducer.arrive(unit); }
    Reducer& reducer;
    std::size_t unit;
  };

  void start_over() {
    next_ = 0;
    std::ranges::fill(launched_, 0);
  }

  /// A parameter that no graph refers to will get no gradient, so nothing has to wait for it.
  void begin(bool last) {
    arrivals_.clear();
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      awaited_[unit] = std::ranges::count_if(units_[unit].indices(), [&](std::size_t index) {
        return torch::autograd::impl::try_get_grad_accumulator(weights_[index].second) != nullptr;
      });
      if (awaited_[unit] == 0) {
        collect(unit);
      }
    }
    last_ = last;
    active_ = true;
  }

  void arrive(std::size_t unit) {
    const std::scoped_lock lock(mutex_);
    if (!active_ || awaited_[unit] == 0) {
      return;
    }
    if (--awaited_[unit] == 0) {
      collect(unit);
      advance();
    }
  }

  void collect(std::size_t unit) {
    units_[unit].collect(used_, keep_);
    arrivals_.push_back(unit);
  }

  void advance() {
    if (request_ && !arrivals_.empty()) {
      request_();
    }
    while (!request_ && last_ && overlap_ && next_ < units_.size() && awaited_[order_[next_]] == 0) {
      launch_until(next_ + 1);
    }
  }

  void end() {
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      if (std::exchange(awaited_[unit], 0) > 0) {
        collect(unit);
      } else if (launched_[unit] == 0 && active_) {
        units_[unit].collect(used_, keep_);
      } else {
        require_no_late_gradient(unit);
      }
    }
    while (request_ && active_) {
      request_();
    }
    active_ = false;
  }

  void require_no_late_gradient(std::size_t unit) const {
    for (const std::size_t index : units_[unit].indices()) {
      if (weights_[index].second.grad().defined()) {
        throw Error("'" + weights_[index].first +
                    "' got a gradient from a backward pass inside the backward pass, after " +
                    "its own had been sent: use etude::recompute for activation checkpointing");
      }
    }
  }

  void launch(std::size_t unit) {
    units_[unit].launch();
    launched_[unit] = 1;
  }

  std::vector<GradBucket> units_;
  const NamedTensors& weights_;
  bool overlap_;
  std::function<void()> request_;
  std::vector<std::size_t> order_;
  std::vector<std::int64_t> awaited_;
  std::vector<std::uint8_t> launched_;
  std::vector<std::uint8_t> used_;
  std::vector<std::size_t> arrivals_;
  std::deque<std::size_t> in_flight_;
  std::size_t next_ = 0;
  bool active_ = false;
  bool last_ = false;
  at::Tensor keep_;
  std::mutex mutex_;
};

}  // namespace etude::detail
