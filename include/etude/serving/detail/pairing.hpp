// Pairs the tensors of a model before training with those after it.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "etude/formats/detail/stored_tensor.hpp"
#include "etude/serving/detail/graph_facts.hpp"
#include "etude/serving/tuned_weights.hpp"

namespace etude::detail {

inline TunedWeight paired(const BaseTensor& before, const BaseTensor& after) {
  TunedWeight weight{.name = after.name,
                     .before = in_file_order(before.values),
                     .after = in_file_order(after.values),
                     .is_buffer = after.is_buffer};
  if (weight.before.scalar_type() != weight.after.scalar_type()) {
    weight.before = weight.before.to(weight.after.scalar_type());
  }
  weight.changed = bytes_of(weight.before) != bytes_of(weight.after);
  if (weight.changed && !weight.after.isfinite().all().item<bool>()) {
    throw InputError("the trained '" + weight.name + "' is not finite: choose other weights of the run");
  }
  return weight;
}

/// A graph reads a tied weight under only one of its names, and an adapter may untie the others.
inline Branches with_tied_names(Branches branches, const ModuleView& module) {
  std::map<const void*, std::vector<std::string>> ties;
  for (const auto& [name, tensor] : module.all_parameters()) {
    ties[tensor.unsafeGetTensorImpl()].push_back(name);
  }
  for (auto& branch : branches) {
    for (const auto& [tensor, names] : ties) {
      if (std::ranges::any_of(names, [&](const std::string& name) { return branch.second.contains(name); })) {
        branch.second.insert(names.begin(), names.end());
      }
    }
  }
  return branches;
}

inline TunedWeights pair_weights(const ModuleView& start, const ModuleView& tuned, const LoraSettings& settings,
                                 const Branches& branches) {
  const at::NoGradGuard no_grad;
  std::map<std::string, BaseTensor> unpaired;
  for (const BaseTensor& tensor : LoraMerger::merged(start, settings)) {
    unpaired[tensor.name] = tensor;
  }
  const auto refuse = [](const std::string& name) {
    throw InputError("the starting model and the trained model disagree about '" + name +
                     "': give the model that the training started from");
  };
  TunedWeights weights;
  std::map<const void*, std::size_t> places;
  const std::vector<BaseTensor> trained = LoraMerger::merged(tuned, settings);
  for (const BaseTensor& after : trained) {
    const auto before = unpaired.extract(after.name);
    if (!before || before.mapped().values.sizes() != after.values.sizes()) {
      refuse(after.name);
    }
    const auto [place, is_first] = places.emplace(after.values.unsafeGetTensorImpl(), weights.size());
    if (is_first) {
      weights.push_back(paired(before.mapped(), after));
    } else {
      weights[place->second].tied_names.push_back(after.name);
    }
    for (const auto& [branch, names] : branches) {
      if (names.contains(after.name_in_module)) {
        weights[place->second].branches.insert(branch);
      }
    }
  }
  if (!unpaired.empty()) {
    refuse(unpaired.begin()->first);
  }
  return weights;
}

}  // namespace etude::detail
