// Divides a model into the units that are reduced, and at stage 3 gathered, as one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "etude/core/module_view.hpp"
#include "etude/parallel/detail/sharding.hpp"

namespace etude::detail {

/// Parameters that lie in one flat buffer.
struct UnitPlan {
  std::vector<std::size_t> indices{};
  std::vector<std::int64_t> offsets{};
  /// With the padding that aligns each parameter, and makes the ranks' parts equal.
  std::int64_t length = 0;
  at::ScalarType master = at::kFloat;
  at::ScalarType working = at::kFloat;
  bool trainable = true;
  /// Whether the unit's weights are whole only while they are in use.
  bool on_demand = false;
};

/// Chooses the unit in which each parameter is gathered at stage 3.
class UnitChooser {
 public:
  UnitChooser(const ModuleView& module, const UnitOptions& options) : parameters_(module.parameters()) {
    std::int64_t total = 0;
    for (const auto& [name, weight] : parameters_) {
      total += weight.numel();
    }
    limit_ =
        options.max_parameters > 0 ? options.max_parameters : std::clamp<std::int64_t>(total / 16, 1 << 20, 1 << 26);
    const std::map<std::string, std::string> types = module.module_types();
    for (const std::string& pattern : options.names) {
      choose(types, "units.names has '" + pattern + "'", [&](const std::string& name, const std::string&) {
        return name_matches(pattern, name) && std::ranges::count(pattern, '.') == std::ranges::count(name, '.');
      });
    }
    for (const std::string& wanted : options.types) {
      choose(types, "units.types has '" + wanted + "'",
             [&](const std::string&, const std::string& type) { return type == wanted || type + "Impl" == wanted; });
    }
    for (const auto& [name, weight] : parameters_) {
      const bool loose = chosen_for(name).empty();
      for (std::size_t dot = name.find('.'); loose && dot != std::string::npos; dot = name.find('.', dot + 1)) {
        loose_sizes_[name.substr(0, dot)] += weight.numel();
      }
    }
  }

  /// A name for each parameter's group.
  std::vector<std::string> groups() const {
    std::vector<std::string> groups;
    std::string module;
    std::int64_t filled = 0;
    int runs = 0;
    for (const auto& [name, weight] : parameters_) {
      if (const std::string chosen = chosen_for(name); !chosen.empty()) {
        groups.push_back(chosen);
        filled = limit_;  // the modules before and after this one are not used together
        continue;
      }
      if (const std::string next = largest_that_fits(name); next != module) {
        module = next;
        const std::int64_t size = loose_sizes_.contains(module) ? loose_sizes_.at(module) : weight.numel();
        runs += filled + size > limit_ ? 1 : 0;
        filled = (filled + size > limit_ ? 0 : filled) + size;
      }
      groups.push_back(concat("#", runs));
    }
    return groups;
  }

 private:
  template <class Wanted>
  void choose(const std::map<std::string, std::string>& types, const std::string& what, const Wanted& wanted) {
    std::set<std::string> known;
    bool found = false;
    for (const auto& [name, type] : types) {
      known.insert(concat(name, " (", type, ")"));
      if (wanted(name, type)) {
        chosen_.insert(name);
        found = true;
      }
    }
    if (!found) {
      throw InputError(what + ", which is none of the model's modules: " + list_of({known.begin(), known.end()}));
    }
  }

  std::string chosen_for(std::string name) const {
    while (!name.empty() && !chosen_.contains(name)) {
      name.resize(name.rfind('.') == std::string::npos ? 0 : name.rfind('.'));
    }
    return name;
  }

  /// A layer's own parameters stay together, however large it is, since one operator names them all.
  std::string largest_that_fits(const std::string& name) const {
    for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
      if (loose_sizes_.at(name.substr(0, dot)) <= limit_ || dot == name.rfind('.')) {
        return name.substr(0, dot);
      }
    }
    return name;
  }

  NamedTensors parameters_;
  std::int64_t limit_ = 0;
  std::set<std::string> chosen_;
  std::map<std::string, std::int64_t> loose_sizes_;  // by module, of the parameters in no chosen module
};

/// Whether this is a matrix of an RNN, GRU or LSTM, which have the same names in C++ and in Python.
inline bool is_recurrent_weight(std::string_view name) {
  name.remove_prefix(name.rfind('.') + 1);
  return name.starts_with("weight_ih_l") || name.starts_with("weight_hh_l") || name.starts_with("weight_hr_l");
}

/// The units in the model's order. Frozen parameters are in no unit, unless they are to be gathered on demand.
inline std::vector<UnitPlan> plan_units(const ModuleView& module, const Sharding& sharding, int shards) {
  constexpr std::int64_t alignment = 16;
  const auto round_up = [](std::int64_t value, std::int64_t step) { return (value + step - 1) / step * step; };
  const NamedTensors parameters = module.parameters();
  const auto groups = sharding.stage == 3 ? UnitChooser(module, sharding.units).groups() : std::vector<std::string>{};
  std::vector<UnitPlan> plans;
  std::map<std::tuple<std::string, at::ScalarType, at::ScalarType, bool>, std::size_t> open;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto& [name, weight] = parameters[i];
    // Norms and biases stay in fp32: they are small, and LayerNorm and BatchNorm need that. A recurrent layer's
    // matrices do too, since cuDNN needs them in the dtype of its biases.
    const bool matrix = weight.scalar_type() == at::kFloat && weight.dim() > 1;
    const bool lowered = matrix && !is_recurrent_weight(name);
    const bool writable = weight.is_non_overlapping_and_dense() && !weight.is_inference();
    const bool stays =
        weight.numel() < sharding.persistent_below || (sharding.working_dtype != at::kFloat && !matrix) || !writable;
    const UnitPlan kind{.master = weight.scalar_type(),
                        .working = lowered ? sharding.working_dtype : weight.scalar_type(),
                        .trainable = weight.requires_grad() && !sharding.forward_only,
                        .on_demand = sharding.stage == 3 && !stays && weight.is_floating_point()};
    if (weight.numel() == 0 || (!kind.trainable && !kind.on_demand)) {
      continue;
    }
    const auto [place, is_new] =
        open.try_emplace({kind.on_demand ? groups[i] : "", kind.master, kind.working, kind.trainable});
    if (is_new || (!kind.on_demand && static_cast<double>((plans[place->second].length + weight.numel()) *
                                                          weight.element_size()) > sharding.bucket_bytes)) {
      place->second = plans.size();
      plans.push_back(kind);
    }
    UnitPlan& plan = plans[place->second];
    plan.indices.push_back(i);
    plan.offsets.push_back(plan.length);
    plan.length += round_up(weight.numel(), alignment);
  }
  for (UnitPlan& plan : plans) {
    plan.length = round_up(plan.length, alignment * shards);
  }
  return plans;
}

}  // namespace etude::detail
