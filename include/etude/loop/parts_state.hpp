// Moves the state of the model, the optimizer and the other parts into a checkpoint, and back.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/checkpointing.hpp"
#include "etude/loop/identity.hpp"
#include "etude/loop/parts.hpp"
#include "etude/loop/running_average.hpp"

namespace etude::detail {

class PartsState {
 public:
  PartsState(Parts& parts, WeightAverage& average) : parts_(parts), average_(average) {}

  RunState capture() const {
    RunState run;
    put(run, "model", model_state());
    put(run, "optimizer", parts_.optimizer.save_state());
    put(run, "average", average_.save_state());
    run.values["extras"] = nlohmann::json::object();
    for (const Extra& extra : parts_.extras) {
      const State state = extra.save();
      if (!is_empty(state)) {
        run.values["extras"][extra.name] = state.values;
      }
      for (const auto& [key, tensor] : state.tensors) {
        if (tensor.defined()) {
          run.parts["extras"][extra.name + "/" + key] = {tensor};
        }
      }
    }
    return run;
  }

  /// Gives warnings. The weights come last, so that a refusal leaves the user's module as it was.
  std::vector<std::string> restore(const SavedState& saved) const {
    const std::string before = kind_of(saved.values().at("optimizer"));
    if (const std::string now = kind_of(parts_.optimizer.save_state().values); before != now) {
      Succession::refuse_resume(saved, concat("the optimizer was ", before, " and is ", now));
    }
    std::vector<std::string> warnings = restore_extras(saved);
    parts_.optimizer.load_state(get(saved, "optimizer"));
    restore_model(saved);
    average_.load_state(get(saved, "average"));
    return warnings;
  }

 private:
  static bool is_empty(const State& state) { return state.values.empty() && state.tensors.empty(); }

  static std::string kind_of(const nlohmann::json& values) {
    return values.contains("kind") ? values.at("kind").dump() : "one of the user's own";
  }

  static void put(RunState& run, const std::string& part, const State& state) {
    run.values[part] = state.values;
    for (const auto& [name, tensor] : state.tensors) {
      if (tensor.defined()) {
        run.parts[part][name] = {tensor};
      }
    }
  }

  static State get(const SavedState& saved, const std::string& part) {
    State state{.values = saved.values().at(part)};
    for (const auto& [name, shape] : saved.shapes(part)) {
      state.tensors[name] = saved.read(part, name);
    }
    return state;
  }

  State model_state() const {
    State state{.values = {{"tied", nlohmann::json::object()}}};
    std::map<const void*, std::string> first_names;
    for (const auto& [name, tensor] : parts_.module.state_dict()) {
      if (const auto [first, is_new] = first_names.emplace(tensor.unsafeGetTensorImpl(), name); is_new) {
        state.tensors[name] = tensor;
      } else {
        state.values["tied"][name] = first->second;
      }
    }
    return state;
  }

  void restore_model(const SavedState& saved) const {
    const torch::NoGradGuard no_grad;
    const nlohmann::json& tied = saved.values().at("model").at("tied");
    for (const auto& [name, tensor] : model_state().tensors) {
      const at::Tensor value = saved.read("model", tied.value(name, name));
      if (value.sizes() != tensor.sizes() || !tensor.is_non_overlapping_and_dense()) {
        tensor.set_data(value.to(tensor.device()));  // a buffer that forward has resized, or an expanded one
      } else {
        tensor.copy_(value);
      }
    }
  }

  std::vector<std::string> restore_extras(const SavedState& saved) const {
    std::vector<std::string> warnings;
    nlohmann::json untaken = saved.values().at("extras");
    const std::map<std::string, Shape> shapes = saved.shapes("extras");
    for (const Extra& extra : parts_.extras) {
      if (!untaken.contains(extra.name)) {
        if (!is_empty(extra.save())) {
          warnings.push_back(concat("the checkpoint has no state for '", extra.name, "', which starts afresh"));
        }
        continue;
      }
      State state{.values = untaken.at(extra.name)};
      untaken.erase(extra.name);
      for (const auto& [key, shape] : shapes) {
        if (key.starts_with(extra.name + "/")) {
          state.tensors[key.substr(extra.name.size() + 1)] = saved.read("extras", key);
        }
      }
      extra.load(state);
    }
    for (const auto& item : untaken.items()) {
      warnings.push_back(concat("the checkpoint has state for '", item.key(), "', which this trainer lacks"));
    }
    return warnings;
  }

  Parts& parts_;
  WeightAverage& average_;
};

}  // namespace etude::detail
