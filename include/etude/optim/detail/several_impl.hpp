// The definitions for etude/optim/several.hpp.
#pragma once

#include <algorithm>
#include <iterator>

#include "etude/core/detail/aliases.hpp"
#include "etude/optim/several.hpp"

namespace etude {

ETUDE_INLINE Optimizers::Optimizers(std::vector<OptimizerFor> parts) : parts_(std::move(parts)) {
  detail::require_option(!parts_.empty(), "the list of optimizers", "empty", "one or more");
}

ETUDE_INLINE void Optimizers::bind(const NamedTensors& parameters, const TiedNames& tied) {
  owners_.clear();
  names_ = detail::names_of(parameters);
  std::vector<NamedTensors> shares(parts_.size());
  for (const auto& entry : parameters) {
    const auto owner = std::ranges::find_if(
        parts_, [&](auto& part) { return detail::matches_parameter(part.match, entry.first, tied); });
    if (owner == parts_.end() && entry.second.requires_grad()) {
      throw InputError("no optimizer matches '" + entry.first + "': add it to one's match, or freeze it");
    }
    owners_.push_back(owner == parts_.end() ? 0 : owner - parts_.begin());
    shares[owners_.back()].push_back(entry);
  }
  groups_.clear();
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    const std::string name = detail::concat("optimizer ", i, "'s match");
    detail::require_option(!parts_[i].match.empty(), name, "empty", "a list of names");
    detail::require_matches(name, parts_[i].match, detail::with_aliases(detail::names_of(shares[i]), tied));
    if (parts_[i].optimizer.needs_closure() || parts_[i].optimizer.members({}).size() > 1) {
      throw InputError("neither L-BFGS nor a list of optimizers can be one of several: choose another");
    }
    parts_[i].optimizer.bind(shares[i], tied);
    groups_.push_back(parts_[i].optimizer.base_rates().size());
  }
}

ETUDE_INLINE std::vector<double> Optimizers::base_rates() const {
  std::vector<double> all;
  for (const OptimizerFor& part : parts_) {
    std::ranges::copy(part.optimizer.base_rates(), std::back_inserter(all));
  }
  return all;
}

ETUDE_INLINE void Optimizers::step(const OptimizerStep& step) {
  for (std::size_t part = 0, group = 0; part < parts_.size(); group += groups_[part++]) {
    std::vector<at::Tensor> grads;
    for (std::size_t i = 0; i < owners_.size(); ++i) {
      if (owners_[i] == part) {
        grads.push_back(step.grads[i]);
      }
    }
    if (std::ranges::any_of(grads, &at::Tensor::defined)) {
      parts_[part].optimizer.step({grads, step.rates.subspan(group, groups_[part]), step.grad_scale, step.skip,
                                   step.momenta.empty() ? step.momenta : step.momenta.subspan(group, groups_[part])});
    }
  }
}

ETUDE_INLINE bool Optimizers::elementwise() const {
  return std::ranges::all_of(parts_, [](const OptimizerFor& part) { return part.optimizer.elementwise(); });
}

ETUDE_INLINE std::vector<AnyOptimizer*> Optimizers::members(detail::Internal /*key*/) {
  std::vector<AnyOptimizer*> all(parts_.size());
  std::ranges::transform(parts_, all.begin(), [](OptimizerFor& part) { return &part.optimizer; });
  return all;
}

ETUDE_INLINE State Optimizers::save_state() const {
  State all{.values = {{"kind", nlohmann::json::array()}}};
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    const State state = parts_[part].optimizer.save_state();
    all.values["kind"].push_back({state.values.value("kind", nlohmann::json()), parts_[part].match});
    all.values["parts"].push_back(state.values);
    if (state.values.contains("order")) {
      all.values["order"] = true;
    }
    for (const auto& [key, tensor] : state.tensors) {
      all.tensors[owner_of(key) == part ? key : detail::concat(part, ":", key)] = tensor;
    }
  }
  return all;
}

ETUDE_INLINE void Optimizers::load_state(const State& all) {
  std::vector<State> states(parts_.size());
  for (const auto& [key, tensor] : all.tensors) {
    const std::optional<std::size_t> owner = owner_of(key);
    states.at(owner ? *owner : std::stoul(key)).tensors[owner ? key : key.substr(key.find(':') + 1)] = tensor;
  }
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    states[part].values = all.values.at("parts").at(part);
    parts_[part].optimizer.load_state(states[part]);
  }
}

ETUDE_INLINE std::optional<std::size_t> Optimizers::owner_of(const std::string& key) const {
  const auto found = std::ranges::find(names_, key.substr(0, key.rfind('/')));
  return found != names_.end() ? std::optional(owners_[found - names_.begin()]) : std::nullopt;
}

ETUDE_INLINE Schedulers::Schedulers(std::vector<AnyScheduler> parts) : parts_(std::move(parts)) {
  detail::require_option(!parts_.empty(), "the list of schedulers", "empty", "one or more");
}

ETUDE_INLINE std::vector<AnyScheduler*> Schedulers::members() {
  std::vector<AnyScheduler*> all(parts_.size());
  std::ranges::transform(parts_, all.begin(), [](AnyScheduler& part) { return &part; });
  return all;
}

ETUDE_INLINE State Schedulers::save_state() const {
  State all;
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    const State state = parts_[part].save_state();
    all.values["parts"].push_back(state.values);
    for (const auto& [key, tensor] : state.tensors) {
      all.tensors[detail::concat(part, ":", key)] = tensor;
    }
  }
  return all;
}

ETUDE_INLINE void Schedulers::load_state(const State& all) {
  std::vector<State> states(parts_.size());
  for (const auto& [key, tensor] : all.tensors) {
    states.at(std::stoul(key)).tensors[key.substr(key.find(':') + 1)] = tensor;
  }
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    states[part].values = all.values.at("parts").at(part);
    if (!states[part].values.empty() || !states[part].tensors.empty()) {
      parts_[part].load_state(states[part]);
    }
  }
}

}  // namespace etude
