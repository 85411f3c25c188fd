// Hands the model to its strategy and its optimizer, and checks that the parts fit together.
#pragma once

#include <ATen/autocast_mode.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <iomanip>
#include <memory>
#include <vector>

#include "etude/core/detail/aliases.hpp"
#include "etude/core/detail/unloaded.hpp"
#include "etude/loop/collective_call.hpp"
#include "etude/loop/datasets.hpp"
#include "etude/loop/resume/run_fingerprint.hpp"
#include "etude/loop/update/optimizer_schedules.hpp"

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

/// Whether the module has come from a file that has weights for all of it.
inline bool is_from_file(const Components& components) {
  return components.module.script({}) || !components.exported_parts.empty();
}

inline void warn_of_unloaded(const Components& components, RankZeroLogger& logger) {
  if (const auto names = unloaded_among(components.module.parameters()); !names.empty() && !is_from_file(components)) {
    logger.warn(concat("load_pretrained has found no weights for these parameters, which start at random: ",
                       list_of(names, 8), ". If they are new, name them in its excludes"));
  }
}

/// Collective. Whether the module has trained weights. Rank 0 decides, since all ranks take its weights.
inline bool is_pretrained(const Components& components, const FitOptions& options) {
  const bool loaded = std::ranges::any_of(components.module.parameters(),
                                          [](const auto& entry) { return entry.second.name() == kPretrained; });
  return Communicator(components.world)
      .broadcast_object(options.pretrained.value_or(loaded || is_from_file(components)), Topic::start);
}

/// Collective. Whether `load_pretrained` has left a parameter random, apart from a LoRA adapter's. Rank 0 decides.
inline bool has_random_parts(const Components& components) {
  const NamedTensors parameters = components.module.parameters();
  const auto is_loaded = [](const auto& entry) { return entry.second.name() == kPretrained; };
  const auto is_random = [&](const auto& entry) {
    return !is_loaded(entry) && entry.first.find("lora_") == std::string::npos;
  };
  const bool found = !is_from_file(components) && std::ranges::any_of(parameters, is_loaded) &&
                     std::ranges::any_of(parameters, is_random);
  return Communicator(components.world).broadcast_object(found, Topic::start);
}

/// The dtype that forward runs in.
inline at::ScalarType autocast_of(const Precision& precision, at::Device device) {
  at::ScalarType dtype = at::kFloat;
  precision.forward(device, [&] {
    dtype =
        at::autocast::is_autocast_enabled(device.type()) ? at::autocast::get_autocast_dtype(device.type()) : at::kFloat;
    return StepOutput{};
  });
  return dtype;
}

/// Collective. The run's fingerprint, once the run is known to make sense, and to be the same on all ranks.
inline RunFingerprint checked_fingerprint(const Components& components, const Datasets& data,
                                          const OptimizerSchedules& schedules, const FitOptions& options) {
  if (data.valid().empty() && options.early_stopping.patience > 0) {
    throw InputError("early stopping needs validation data: pass some to fit, or set its patience to 0");
  }
  if (data.valid().empty() && (options.restore_best_weights || !options.guard.metric.empty())) {
    throw InputError(concat(options.restore_best_weights ? "restore_best_weights" : "the guard",
                            " needs validation data: pass some to fit"));
  }
  if (data.valid().empty() && !schedules.watchers().empty()) {
    throw InputError(
        concat("the scheduler watches '", schedules.watchers().front()->metric(), "': pass validation data to fit"));
  }
  RunFingerprint run =
      run_fingerprint(components.module, components.world.size(), options, data.fingerprint(options.seed));
  require_same_run(Communicator(components.world), run, options, components.make_checkpointer != nullptr);
  return run;
}

/// Collective. Makes the strategy, binds the optimizer to its parameters, and starts the precision policy.
inline Strategy& start_training(Components& components, OptimizerSchedules& schedules, CollectiveCall& call) {
  const at::Device device = components.world.device();
  const c10::DeviceGuard on_device(device);
  require_trainable(components.module.parameters());
  Strategy& strategy =
      call.adopt(components.make_strategy ? components.make_strategy(components.module)
                                          : std::make_unique<Strategy>(components.module, components.world));
  const StrategyTraits traits = strategy.traits();
  if (traits.flat && !components.optimizer.elementwise()) {
    throw InputError(
        "this parallel policy hands the optimizer flat slices of the parameters, so it must be element-wise, which "
        "Muon and L-BFGS are not: use DdpPolicy, without a working_dtype. If your own optimizer is, give it `static "
        "bool elementwise() { return true; }`");
  }
  if (traits.autocast && traits.autocast != autocast_of(components.precision, device)) {
    throw InputError(
        concat("working_dtype is ", *traits.autocast, ", so forward must run in that: add an AmpPolicy with it"));
  }
  if (components.optimizer.needs_closure() && !components.hooks.on_before_optimizer_step.empty()) {
    throw InputError(
        "L-BFGS computes further gradients within its step, which on_before_optimizer_step would not see: drop one");
  }
  schedules.start(components.optimizer, strategy.parameters(), aliases_in(components.module.all_parameters()));
  components.precision.start(device);

  Facts facts{{"the precision", concat(autocast_of(components.precision, device))},
              {"on_before_optimizer_step", components.hooks.on_before_optimizer_step.empty() ? "absent" : "present"}};
  const std::vector<double> base = components.optimizer.base_rates();
  const std::vector<double> first = schedules.next(base, {}, {}).rates;
  for (std::size_t group = 0; group < base.size(); ++group) {
    facts["the learning rate"] += concat(std::setprecision(17), base[group], " (first ", first[group], ")");
  }
  require_same_on_all_ranks(Communicator(components.world), facts);
  return strategy;
}

/// Collective. Puts the module on the device, or each rank's part of it where the policy shards the weights.
inline void start_validation(Components& components, CollectiveCall& call) {
  const c10::DeviceGuard on_device(components.world.device());
  if (auto strategy =
          components.make_validation_strategy ? components.make_validation_strategy(components.module) : nullptr) {
    call.adopt(std::move(strategy));
  } else {
    components.module.to(components.world.device());
  }
}

}  // namespace etude::detail
