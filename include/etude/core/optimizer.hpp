// The Optim slot.
#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "etude/core/state.hpp"

namespace etude {

/// All that an optimizer gets for one update.
struct OptimizerStep {
  /// One gradient per bound parameter, laid out like it. An undefined one means: leave this parameter alone.
  std::span<const at::Tensor> grads{};
  /// The learning rate of each group.
  std::span<const double> rates{};
  /// An fp32 scalar on the device to divide the gradients by. It holds the weighting, the loss scale and clipping.
  at::Tensor grad_scale{};
  /// An fp32 scalar on the device: 1 if this update must change nothing, else 0.
  at::Tensor skip{};
};

/// What the Optim slot takes. `bind` starts afresh on a run's parameters; `base_rates` then gives each group's rate.
/// To be sharded it needs `bool elementwise() const`, saying that no element's step depends on another's.
template <class T>
concept Optimizer = requires(T& optimizer, const NamedTensors& parameters, const OptimizerStep& step) {
  optimizer.bind(parameters);
  { optimizer.base_rates() } -> std::convertible_to<std::vector<double>>;
  optimizer.step(step);
};

/// An optimizer chosen at run time. It owns the one that it is given, or refers to one given by `std::ref`.
class AnyOptimizer {
 public:
  template <class T>
    requires(!std::same_as<T, AnyOptimizer> && Optimizer<std::unwrap_reference_t<T>>)
  AnyOptimizer(T optimizer) : held_(std::make_unique<Holder<std::unwrap_reference_t<T>>>(std::move(optimizer))) {}

  void bind(const NamedTensors& parameters) { held_->bind(parameters); }
  std::vector<double> base_rates() const { return held_->base_rates(); }
  void step(const OptimizerStep& step) { held_->step(step); }
  bool elementwise() const { return held_->elementwise(); }
  State save_state() const { return held_->save_state(); }
  void load_state(const State& state) { held_->load_state(state); }

 private:
  struct Interface {
    virtual ~Interface() = default;
    virtual void bind(const NamedTensors& parameters) = 0;
    virtual std::vector<double> base_rates() = 0;
    virtual void step(const OptimizerStep& step) = 0;
    virtual bool elementwise() const = 0;
    virtual State save_state() const = 0;
    virtual void load_state(const State& state) = 0;
  };

  template <class T>
  struct Holder final : Interface {
    explicit Holder(T given) : optimizer(std::forward<T>(given)) {}
    void bind(const NamedTensors& parameters) override { optimizer.bind(parameters); }
    std::vector<double> base_rates() override { return optimizer.base_rates(); }
    void step(const OptimizerStep& step) override { optimizer.step(step); }
    bool elementwise() const override {
      if constexpr (requires { optimizer.elementwise(); }) {
        return optimizer.elementwise();
      } else {
        return false;
      }
    }
    State save_state() const override { return detail::state_of(optimizer); }
    void load_state(const State& state) override { detail::restore(optimizer, state); }
    T optimizer;
  };

  std::unique_ptr<Interface> held_;
};

}  // namespace etude
