// The categories of policy, and what each must provide.
#pragma once

#include <concepts>
#include <memory>

#include "etude/core/world.hpp"
#include "etude/policy/checkpointer.hpp"
#include "etude/policy/strategy.hpp"

namespace etude {

/// A policy names its category with `using category = ...`. A trainer takes at most one of each.
struct ParallelCategory {};
struct PrecisionCategory {};
struct CheckpointCategory {};
struct KernelCategory {};

/// Decides where the model lives, and who holds its weights and gradients. `make_strategy` is collective.
template <class T>
concept ParallelPolicy = requires(T& policy, const ModuleView& module) {
  requires std::same_as<typename T::category, ParallelCategory>;
  { policy.world() } -> std::convertible_to<World>;
  { policy.make_strategy(module) } -> std::convertible_to<std::unique_ptr<Strategy>>;
};

/// Decides the precision of forward, and scales the loss.
template <class T>
concept PrecisionPolicy = requires(T& policy, at::Device device, const at::Tensor& overflow) {
  requires std::same_as<typename T::category, PrecisionCategory>;
  policy.start(device);                                        // at the start of a fit
  policy.autocast(device);                                     // returns a guard, held around each forward
  { policy.loss_scale() } -> std::convertible_to<at::Tensor>;  // a scalar on the device, or undefined
  { policy.min_loss_scale() } -> std::convertible_to<double>;
  policy.update_scale(overflow);  // an fp32 scalar on the device: 1 after a non-finite update, else 0
};

/// Decides when a run is saved, and where it goes on from.
template <class T>
concept SavingPolicy = requires(T& policy, Run& run, const StateAccess& state) {
  requires std::same_as<typename T::category, CheckpointCategory>;
  { policy.make_checkpointer(run, state) } -> std::convertible_to<std::unique_ptr<Checkpointer>>;
};

/// Decides which kernels a step's operators run on.
template <class T>
concept KernelChoicePolicy = requires(T& policy, at::Device device) {
  requires std::same_as<typename T::category, KernelCategory>;
  policy.scope(device);  // returns a guard, held around each forward
};

/// Trains on one device. A trainer with no parallel policy behaves as if it had `OneDevicePolicy{}`.
class OneDevicePolicy {
 public:
  /// It is a trainer's one parallel policy.
  using category = ParallelCategory;

  /// The current CUDA device where there is one, else the CPU.
  OneDevicePolicy() = default;
  /// On this device. Throws InputError if there is no such device.
  explicit OneDevicePolicy(at::Device device) : world_(device) {}

  /// One rank, on that device.
  const World& world() const { return world_; }
  /// Empty, since a run's report names the device anyway.
  static std::string description() { return ""; }
  /// Moves the module to the device, for one call to `fit`.
  std::unique_ptr<Strategy> make_strategy(const ModuleView& module) const {
    return std::make_unique<Strategy>(module, world_);
  }

 private:
  World world_;
};

}  // namespace etude
