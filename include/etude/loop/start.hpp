// Hands the model to its engine and its optimizer, and checks that the parts fit together.
#pragma once

#include <ATen/autocast_mode.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <iomanip>

#include "etude/loop/team.hpp"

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

/// The dtype that forward runs in.
inline at::ScalarType autocast_of(const Team& team) {
  const at::DeviceType type = team.world.device().type();
  at::ScalarType dtype = at::kFloat;
  team.precision.forward(team.world.device(), [&] {
    dtype = at::autocast::is_autocast_enabled(type) ? at::autocast::get_autocast_dtype(type) : at::kFloat;
    return StepOutput{};
  });
  return dtype;
}

inline Engine& start_engine(Team& team) {
  const c10::DeviceGuard on_device(team.world.device());
  require_trainable(team.module.parameters());
  team.set_engine(team.make_engine(team.module));
  const EngineTraits traits = team.engine->traits();
  if (traits.flat && !team.optimizer.elementwise()) {
    throw InputError(
        "this parallel policy hands the optimizer flat slices of the parameters, so it must be element-wise. If it "
        "is, give it `static bool elementwise() { return true; }`; if not, use DdpPolicy");
  }
  if (traits.autocast && traits.autocast != autocast_of(team)) {
    throw InputError(
        concat("working_dtype is ", *traits.autocast, ", so forward must run in that: add an AmpPolicy with it"));
  }
  team.roster.start(team.optimizer, team.engine->parameters());
  team.precision.start(team.world.device());

  Facts facts{{"the precision", concat(autocast_of(team))}};
  const std::vector<double> base = team.optimizer.base_rates();
  const std::vector<double> first = team.roster.next(base, {}, {}).rates;
  for (std::size_t group = 0; group < base.size(); ++group) {
    facts["the learning rate"] += concat(std::setprecision(17), base[group], " (first ", first[group], ")");
  }
  require_same(team.world, facts);
  return *team.engine;
}

/// Puts the module on the device, or each rank's part of it where the policy shards the weights.
inline void start_validation(Team& team) {
  const c10::DeviceGuard on_device(team.world.device());
  if (auto engine = team.make_validation_engine ? team.make_validation_engine(team.module) : nullptr) {
    team.set_engine(std::move(engine));
  } else {
    team.module.to(team.world.device());
  }
}

}  // namespace etude::detail
