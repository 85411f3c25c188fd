// The state of a torch::optim optimizer, keyed by parameter name instead of by address.
#pragma once

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/core/state.hpp"

namespace etude::detail {

/// The per-parameter state of each optimizer that LibTorch ships.
template <class Optim>
struct StockSlots {};
template <>
struct StockSlots<torch::optim::SGD> : std::type_identity<torch::optim::SGDParamState> {};
template <>
struct StockSlots<torch::optim::Adam> : std::type_identity<torch::optim::AdamParamState> {};
template <>
struct StockSlots<torch::optim::AdamW> : std::type_identity<torch::optim::AdamWParamState> {};
template <>
struct StockSlots<torch::optim::RMSprop> : std::type_identity<torch::optim::RMSpropParamState> {};
template <>
struct StockSlots<torch::optim::Adagrad> : std::type_identity<torch::optim::AdagradParamState> {};

template <class Optim>
bool is_elementwise() {
  if constexpr (requires { Optim::elementwise(); }) {
    return Optim::elementwise();
  } else {
    return requires { typename StockSlots<Optim>::type; };
  }
}

template <class Slots, class Visit>
void for_each_slot(Slots& slots, const Visit& visit) {
  if constexpr (requires { slots.exp_avg(); }) {
    visit("exp_avg", slots.exp_avg());
    visit("exp_avg_sq", slots.exp_avg_sq());
    visit("max_exp_avg_sq", slots.max_exp_avg_sq());
  }
  if constexpr (requires { slots.square_avg(); }) {
    visit("square_avg", slots.square_avg());
    visit("grad_avg", slots.grad_avg());
  }
  if constexpr (requires { slots.momentum_buffer(); }) {
    visit("momentum_buffer", slots.momentum_buffer());
  }
  if constexpr (requires { slots.sum(); }) {
    visit("sum", slots.sum());
  }
}

template <class Slots>
State slots_by_name(torch::optim::Optimizer& optimizer, const NamedTensors& parameters) {
  State state;
  for (const auto& entry : parameters) {
    const auto found = optimizer.state().find(entry.second.unsafeGetTensorImpl());
    if (found == optimizer.state().end()) {
      continue;
    }
    auto& slots = static_cast<Slots&>(*found->second);
    for_each_slot(slots, [&](const char* slot, const at::Tensor& tensor) {
      if (tensor.defined()) {
        state.tensors[entry.first + "/" + slot] = tensor;
      }
    });
    if constexpr (requires { slots.step(); }) {
      state.tensors[entry.first + "/step"] = at::scalar_tensor(slots.step(), at::kLong);
    }
  }
  return state;
}

template <class Slots>
void restore_slots(torch::optim::Optimizer& optimizer, const NamedTensors& parameters, const State& state) {
  for (const auto& entry : parameters) {
    auto slots = std::make_unique<Slots>();
    bool used = false;
    for_each_slot(*slots, [&](const char* slot, at::Tensor& tensor) {
      if (const auto saved = state.tensors.find(entry.first + "/" + slot); saved != state.tensors.end()) {
        tensor = at::empty_like(entry.second.detach()).copy_(saved->second);
        used = true;
      }
    });
    if (used) {
      if constexpr (requires { slots->step(); }) {
        slots->step(state.tensors.at(entry.first + "/step").template item<std::int64_t>());
      }
      optimizer.state()[entry.second.unsafeGetTensorImpl()] = std::move(slots);
    }
  }
}

/// Any other optimizer keeps its state with its own `save` and `load`, which go by position.
inline State archived(const torch::optim::Optimizer& optimizer, const NamedTensors& parameters) {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::string bytes;
  archive.save_to([&](const void* data, std::size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  return {.values = {{"order", names_of(parameters)}},
          .tensors = {{"archive", at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone()}}};
}

template <class... Options>
bool is_any_of(const torch::optim::OptimizerOptions& options) {
  return ((typeid(options) == typeid(Options)) || ...);
}

/// LibTorch's `load` also replaces the options by the checkpoint's. LibTorch's own kinds of options are put back, since
/// they are the user's settings. Another kind may hold state.
inline void load_keeping_options(torch::optim::Optimizer& optimizer, torch::serialize::InputArchive& archive) {
  namespace optim = torch::optim;
  const std::vector<optim::OptimizerParamGroup> before = optimizer.param_groups();
  optimizer.load(archive);
  for (std::size_t group = 0; group < before.size(); ++group) {
    if (is_any_of<optim::LBFGSOptions, optim::SGDOptions, optim::AdamOptions, optim::AdamWOptions,
                  optim::RMSpropOptions, optim::AdagradOptions>(before[group].options())) {
      optimizer.param_groups().at(group).set_options(before[group].options().clone());
    }
  }
}

inline void restore_archived(torch::optim::Optimizer& optimizer, const NamedTensors& parameters, const State& state) {
  if (state.values.at("order") != names_of(parameters)) {
    throw InputError(
        "the optimizer saves its state by position, and the model's parameters are now in another order: put them "
        "back in the order that the checkpoint was made with");
  }
  const at::Tensor& bytes = state.tensors.at("archive");
  torch::serialize::InputArchive archive;
  archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(), parameters.at(0).second.device());
  load_keeping_options(optimizer, archive);
}

template <class Optim>
State stock_state(torch::optim::Optimizer& optimizer, const NamedTensors& parameters) {
  State state;
  if constexpr (Stateful<Optim>) {
    state = static_cast<Optim&>(optimizer).save_state();
  } else if constexpr (requires { typename StockSlots<Optim>::type; }) {
    state = slots_by_name<typename StockSlots<Optim>::type>(optimizer, parameters);
  } else {
    if (std::same_as<decltype(&Optim::save), decltype(&torch::optim::Optimizer::save)> && !optimizer.state().empty()) {
      throw Error(name_of_type<Optim>() + " has state but cannot save it: override its save and load");
    }
    state = archived(optimizer, parameters);
  }
  state.values["kind"] = name_of_type<Optim>();
  return state;
}

template <class Optim>
void restore_stock(torch::optim::Optimizer& optimizer, const NamedTensors& parameters, const State& state) {
  if constexpr (Stateful<Optim>) {
    static_cast<Optim&>(optimizer).load_state(state);
  } else if constexpr (requires { typename StockSlots<Optim>::type; }) {
    restore_slots<typename StockSlots<Optim>::type>(optimizer, parameters, state);
  } else {
    restore_archived(optimizer, parameters, state);
  }
}

}  // namespace etude::detail
