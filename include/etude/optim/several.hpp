// Several optimizers in one run, each with its own parameters and its own scheduler.
#pragma once

#include <algorithm>
#include <vector>

#include "etude/core/optimizer.hpp"
#include "etude/core/scheduler.hpp"

namespace etude {

/// An optimizer, and the parameters that it trains.
struct OptimizerFor {
  /// Names as in a ParamGroup. A parameter goes to the first optimizer that names it; "*" takes the rest.
  std::vector<std::string> match;
  AnyOptimizer optimizer;
};

/// An update steps the one that the model's `optim_idx` names, and drops the other parameters' gradients.
class Optimizers {
 public:
  template <std::same_as<OptimizerFor>... Parts>
  explicit Optimizers(OptimizerFor first, Parts... more) {
    parts_.push_back(std::move(first));
    (parts_.push_back(std::move(more)), ...);
  }

  explicit Optimizers(std::vector<OptimizerFor> parts) : parts_(std::move(parts)) {
    detail::require_option(!parts_.empty(), "the list of optimizers", "empty", "one or more");
  }

  void bind(const NamedTensors& parameters) {
    owners_.clear();
    names_ = detail::names_of(parameters);
    std::vector<NamedTensors> shares(parts_.size());
    for (const auto& entry : parameters) {
      const auto owner =
          std::ranges::find_if(parts_, [&](auto& part) { return detail::any_matches(part.match, entry.first); });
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
      detail::require_matches(name, parts_[i].match, detail::names_of(shares[i]));
      if (parts_[i].optimizer.needs_closure() || parts_[i].optimizer.members({}).size() > 1) {
        throw InputError("neither L-BFGS nor a list of optimizers can be one of several: choose another");
      }
      parts_[i].optimizer.bind(shares[i]);
      groups_.push_back(parts_[i].optimizer.base_rates().size());
    }
  }

  /// The first optimizer's groups, then the second's, and so on.
  std::vector<double> base_rates() const {
    std::vector<double> all;
    for (const OptimizerFor& part : parts_) {
      std::ranges::copy(part.optimizer.base_rates(), std::back_inserter(all));
    }
    return all;
  }

  /// Steps each that has a gradient.
  void step(const OptimizerStep& step) {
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

  bool elementwise() const {
    return std::ranges::all_of(parts_, [](const OptimizerFor& part) { return part.optimizer.elementwise(); });
  }

  std::vector<AnyOptimizer*> members(detail::Internal /*key*/) {
    std::vector<AnyOptimizer*> all(parts_.size());
    std::ranges::transform(parts_, all.begin(), [](OptimizerFor& part) { return &part.optimizer; });
    return all;
  }

  std::span<const std::size_t> owners(detail::Internal /*key*/) const { return owners_; }

  /// A tensor that is named after a parameter keeps its name, by which it is sharded. Any other gets "<part>:" before
  /// it.
  State save_state() const {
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

  void load_state(const State& all) {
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

 private:
  std::optional<std::size_t> owner_of(const std::string& key) const {
    const auto found = std::ranges::find(names_, key.substr(0, key.rfind('/')));
    return found != names_.end() ? std::optional(owners_[found - names_.begin()]) : std::nullopt;
  }

  std::vector<OptimizerFor> parts_;
  std::vector<std::string> names_;
  std::vector<std::size_t> owners_;
  std::vector<std::size_t> groups_;  // how many each part has
};

/// One scheduler for each of an `Optimizers`. Each counts its own optimizer's updates.
class Schedulers {
 public:
  template <Scheduler... Parts>
    requires(sizeof...(Parts) > 1)
  explicit Schedulers(Parts... parts) {
    (parts_.emplace_back(std::move(parts)), ...);
  }

  explicit Schedulers(std::vector<AnyScheduler> parts) : parts_(std::move(parts)) {
    detail::require_option(!parts_.empty(), "the list of schedulers", "empty", "one or more");
  }

  /// Those of the first. The trainer asks each member.
  Cadence cadence() const { return parts_.front().cadence(); }
  double rate(double base, std::int64_t step) const { return parts_.front().rate(base, step); }

  std::vector<AnyScheduler*> members(detail::Internal /*key*/) {
    std::vector<AnyScheduler*> all(parts_.size());
    std::ranges::transform(parts_, all.begin(), [](AnyScheduler& part) { return &part; });
    return all;
  }

  State save_state() const {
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

  void load_state(const State& all) {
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

 private:
  std::vector<AnyScheduler> parts_;
};

}  // namespace etude
