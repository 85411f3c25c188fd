// The definitions for etude/optim/detail/fused.hpp.
#pragma once

#include <utility>

#include "etude/core/detail/aliases.hpp"
#include "etude/optim/detail/fused.hpp"

namespace etude::detail {

ETUDE_INLINE GroupSettings::GroupSettings(double lr, double weight_decay, const std::vector<ParamGroup>& groups)
    : rates{lr}, decays{weight_decay} {
  for (const ParamGroup& group : groups) {
    require_option(!group.match.empty(), "a parameter group's match", "empty", "a list of names");
    rates.push_back(group.lr.value_or(lr));
    decays.push_back(group.weight_decay.value_or(weight_decay));
    patterns.push_back(group.match);
  }
  for (std::size_t i = 0; i < rates.size(); ++i) {
    require_non_negative("lr", rates[i]);
    require_non_negative("weight_decay", decays[i]);
  }
}

ETUDE_INLINE std::vector<std::size_t> GroupSettings::assign(const NamedTensors& parameters,
                                                            const TiedNames& tied) const {
  std::vector<std::size_t> group_of(parameters.size(), 0);
  for (std::size_t group = 1; group <= patterns.size(); ++group) {
    for (const std::string& pattern : patterns[group - 1]) {
      bool took = false;
      for (std::size_t i = 0; i < parameters.size(); ++i) {
        if ((group_of[i] == 0 || group_of[i] == group) && matches_parameter({pattern}, parameters[i].first, tied)) {
          group_of[i] = group;
          took = true;
        }
      }
      if (!took) {
        throw InputError(concat("parameter group ", group, ": '", pattern,
                                "' matches no parameter that an earlier group has not taken; the model has ",
                                list_of(with_aliases(names_of(parameters), tied))));
      }
    }
  }
  return group_of;
}

ETUDE_INLINE void FusedOptimizer::bind(const NamedTensors& parameters, const TiedNames& tied) {
  group_of_ = groups_.assign(parameters, tied);
  parameters_ = parameters;
  slots_.assign(parameters.size(), {});
  used_.clear();
  lists_.clear();
  // Frozen parameters stay on the GPU when the optimizer is offloaded.
  const auto trained = std::ranges::find_if(parameters, [](auto& entry) { return entry.second.requires_grad(); });
  const at::Device device = (trained != parameters.end() ? *trained : parameters.at(0)).second.device();
  steps_ = at::zeros({std::ssize(parameters)}, at::device(device).dtype(at::kFloat));
}

ETUDE_INLINE std::vector<GroupInfo> FusedOptimizer::groups(Internal /*key*/) const {
  std::vector<GroupInfo> all(groups_.decays.size());
  for (std::size_t group = 0; group < all.size(); ++group) {
    all[group].weight_decay = groups_.decays[group];
  }
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    all[group_of_[i]].parameters.push_back(parameters_[i].first);
  }
  return all;
}

ETUDE_INLINE State FusedOptimizer::save_state() const {
  State state{.values = {{"kind", kind_}}};
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    for (std::size_t slot = 0; slot < slots_[i].size(); ++slot) {
      state.tensors[key(i, slot_names_[slot])] = slots_[i][slot];
    }
    if (!slots_[i].empty()) {
      state.tensors[key(i, "step")] = step_of(i);
    }
  }
  return state;
}

ETUDE_INLINE void FusedOptimizer::load_state(const State& state) {
  const torch::NoGradGuard no_grad;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (!state.tensors.contains(key(i, "step"))) {
      continue;
    }
    allocate(i);
    step_of(i).copy_(state.tensors.at(key(i, "step")));
    for (std::size_t slot = 0; slot < slot_names_.size(); ++slot) {
      const auto saved = state.tensors.find(key(i, slot_names_[slot]));
      if (saved == state.tensors.end() || saved->second.sizes() != slots_[i][slot].sizes()) {
        throw InputError(concat("the optimizer's state has no '", key(i, slot_names_[slot]), "' of shape ",
                                slots_[i][slot].sizes(), ": use the optimizer and model that it was saved with"));
      }
      slots_[i][slot].copy_(saved->second);
    }
  }
}

ETUDE_INLINE FusedOptimizer::FusedOptimizer(std::string kind, GroupSettings groups, std::vector<std::string> slot_names)
    : kind_(std::move(kind)), groups_(std::move(groups)), slot_names_(std::move(slot_names)) {}

ETUDE_INLINE void FusedOptimizer::add_momentum_buffer() {
  if (std::ranges::find(slot_names_, "momentum_buffer") == slot_names_.end()) {
    slot_names_.emplace_back("momentum_buffer");
    kind_ += " with momentum";
  }
}

ETUDE_INLINE void FusedOptimizer::allocate(std::size_t index) {
  const at::Tensor& weight = parameters_[index].second;
  while (slots_[index].size() < slot_names_.size()) {
    slots_[index].push_back(at::empty_strided(weight.sizes(), weight.strides(), weight.options()).zero_());
  }
}

ETUDE_INLINE FusedList& FusedOptimizer::list_for(std::size_t index) {
  const auto found = std::ranges::find_if(lists_, [&](const FusedList& list) {
    return list.group == group_of_[index] && list.weights.front().dtype() == parameters_[index].second.dtype();
  });
  if (found != lists_.end()) {
    return *found;
  }
  lists_.push_back({.group = group_of_[index]});
  lists_.back().slots.resize(slot_names_.size());
  return lists_.back();
}

ETUDE_INLINE void FusedOptimizer::rebuild(std::span<const at::Tensor> grads) {
  lists_.clear();
  used_.assign(grads.size(), false);
  const at::Tensor mask = at::zeros(steps_.sizes(), at::dtype(at::kFloat).pinned_memory(steps_.is_cuda()));
  for (std::size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].defined()) {
      continue;
    }
    allocate(i);
    used_[i] = true;
    mask.mutable_data_ptr<float>()[i] = 1;
    FusedList& list = list_for(i);
    list.indices.push_back(i);
    list.weights.push_back(parameters_[i].second);
    list.steps.push_back(step_of(i));
    for (std::size_t slot = 0; slot < slot_names_.size(); ++slot) {
      list.slots[slot].push_back(slots_[i][slot]);
    }
  }
  used_mask_ = mask.to(steps_.device(), /*non_blocking=*/true);
}

}  // namespace etude::detail
