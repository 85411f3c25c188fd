// The Optim slot.
#pragma once

#include <concepts>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/state.hpp"

namespace etude {

/// From a tied parameter's first name, under which the parameter is bound, to each of its other names.
using TiedNames = std::multimap<std::string, std::string>;

/// An update's loss, and its true gradient for each bound parameter, at the present weights.
struct Objective {
  /// The weighted mean over the update's batches.
  double loss = 0;
  /// In the order of the bound parameters.
  std::vector<at::Tensor> grads{};
};

/// All that an optimizer gets for one update.
struct OptimizerStep {
  /// One gradient per bound parameter, laid out like it. An undefined gradient means: leave this parameter alone.
  std::span<const at::Tensor> grads{};
  /// The learning rate of each group.
  std::span<const double> rates{};
  /// An fp32 scalar on the device to divide the gradients by. It holds the weighting, the loss scale and clipping.
  at::Tensor grad_scale{};
  /// An fp32 scalar on the device: 1 if this update must change nothing, else 0.
  at::Tensor skip{};
  /// For each group, the momentum that a scheduler has set, if any. The span may be empty.
  std::span<const std::optional<double>> momenta{};
  /// For an optimizer whose `needs_closure()` is true. The first call gives the loss and gradients that are known
  /// already, and each further call runs the update's batches again.
  std::function<Objective()> closure{};

  /// The momentum that the schedule gives a group, or else `own`.
  double momentum_or(std::size_t group, double own) const {
    return momenta.empty() ? own : momenta[group].value_or(own);
  }
};

/// What the Optim slot takes. `bind` starts afresh on a run's parameters; `base_rates` then gives each group's rate.
/// Optional members:
/// - `bool elementwise() const` says that no element's step depends on another element, which sharding needs.
/// - `bool accept_momentum()`, called before `bind`, lets a scheduler set the momentum.
/// - `bind(parameters, const TiedNames&)` is called in place of `bind(parameters)`, for choosing parameters by name.
template <class T>
concept Optimizer = requires(T& optimizer, const NamedTensors& parameters, const OptimizerStep& step) {
  optimizer.bind(parameters);
  { optimizer.base_rates() } -> std::convertible_to<std::vector<double>>;
  optimizer.step(step);
};

/// An optimizer chosen at run time.
class AnyOptimizer {
 public:
  /// Owns the optimizer, or refers to one that is given by `std::ref`.
  template <class T>
    requires(!std::same_as<T, AnyOptimizer> && Optimizer<std::unwrap_reference_t<T>>)
  AnyOptimizer(T optimizer) : held_(std::make_unique<Holder<std::unwrap_reference_t<T>>>(std::move(optimizer))) {}

  /// Starts afresh on these parameters.
  void bind(const NamedTensors& parameters, const TiedNames& tied = {}) { held_->bind(parameters, tied); }
  /// Each group's learning rate, before scheduling.
  std::vector<double> base_rates() const { return held_->base_rates(); }
  /// Applies one update.
  void step(const OptimizerStep& step) { held_->step(step); }
  /// Whether the optimizer works on flat slices of the parameters, and so can be sharded.
  bool elementwise() const { return held_->elementwise(); }
  /// Whether the optimizer evaluates the loss again within a step, as L-BFGS does.
  bool needs_closure() const { return held_->needs_closure(); }
  /// Asks the optimizer to take its momentum from the schedule, and gives whether the optimizer can.
  bool accept_momentum() { return held_->accept_momentum(); }
  /// The parts of an `Optimizers`; otherwise this optimizer alone.
  std::vector<AnyOptimizer*> members(detail::Internal /*key*/) { return held_->members(*this); }
  /// For an `Optimizers`, the part that each bound parameter belongs to; otherwise empty.
  std::span<const std::size_t> owners(detail::Internal /*key*/) const { return held_->owners(); }
  /// Each group's parameters and weight decay; empty for a user's optimizer.
  std::vector<detail::GroupInfo> groups(detail::Internal /*key*/) const { return held_->groups(); }
  /// The optimizer's state, for a checkpoint.
  State save_state() const { return held_->save_state(); }
  /// Restores the state that `save_state` gave. Call `bind` first.
  void load_state(const State& state) { held_->load_state(state); }

 private:
  struct Interface {
    virtual ~Interface() = default;
    virtual void bind(const NamedTensors& parameters, const TiedNames& tied) = 0;
    virtual std::vector<double> base_rates() = 0;
    virtual void step(const OptimizerStep& step) = 0;
    virtual bool elementwise() const = 0;
    virtual bool needs_closure() const = 0;
    virtual bool accept_momentum() = 0;
    virtual std::vector<AnyOptimizer*> members(AnyOptimizer& self) = 0;
    virtual std::span<const std::size_t> owners() const = 0;
    virtual std::vector<detail::GroupInfo> groups() const = 0;
    virtual State save_state() const = 0;
    virtual void load_state(const State& state) = 0;
  };

  template <class T>
  struct Holder final : Interface {
    explicit Holder(T given) : optimizer(std::forward<T>(given)) {}
    void bind(const NamedTensors& parameters, [[maybe_unused]] const TiedNames& tied) override {
      if constexpr (requires { optimizer.bind(parameters, tied); }) {
        optimizer.bind(parameters, tied);
      } else {
        optimizer.bind(parameters);
      }
    }
    std::vector<double> base_rates() override { return optimizer.base_rates(); }
    void step(const OptimizerStep& step) override { optimizer.step(step); }
    bool elementwise() const override {
      if constexpr (requires { optimizer.elementwise(); }) {
        return optimizer.elementwise();
      }
      return false;
    }
    bool needs_closure() const override {
      if constexpr (requires { optimizer.needs_closure(); }) {
        return optimizer.needs_closure();
      }
      return false;
    }
    bool accept_momentum() override {
      if constexpr (requires { optimizer.accept_momentum(); }) {
        return optimizer.accept_momentum();
      }
      return false;
    }
    std::vector<AnyOptimizer*> members(AnyOptimizer& self) override {
      if constexpr (requires { optimizer.members(detail::Internal{}); }) {
        return optimizer.members(detail::Internal{});
      }
      return {&self};
    }
    std::span<const std::size_t> owners() const override {
      if constexpr (requires { optimizer.owners(detail::Internal{}); }) {
        return optimizer.owners(detail::Internal{});
      }
      return {};
    }
    std::vector<detail::GroupInfo> groups() const override {
      if constexpr (requires { optimizer.groups(detail::Internal{}); }) {
        return optimizer.groups(detail::Internal{});
      }
      return {};
    }
    State save_state() const override { return detail::state_of(optimizer); }
    void load_state(const State& state) override { detail::restore(optimizer, state); }
    T optimizer;
  };

  std::unique_ptr<Interface> held_;
};

}  // namespace etude
