// Moves the state of the model, the optimizer and the other parts into a checkpoint, and back.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "etude/loop/best_weights.hpp"
#include "etude/loop/bind/components.hpp"
#include "etude/loop/resume/resume_check.hpp"
#include "etude/loop/update/weight_ema.hpp"
#include "etude/policy/checkpointer.hpp"

namespace etude::detail {

/// A tensor that is named after a sharded parameter, and is as long as this rank's slice of it, is such a slice too.
class ComponentState {
 public:
  ComponentState(Components& components, const Strategy& strategy, WeightEma& average, BestWeights& best)
      : components_(components), strategy_(strategy), average_(average), best_(best), rank_(components.world.rank()) {}

  /// The part of the state that this rank has to write.
  RunState capture() {
    find_slices();
    RunState run{.writers = strategy_.traits().shards};
    if (rank_ >= run.writers) {
      return run;
    }
    put(run, "model", model_state());
    put(run, "optimizer", components_.optimizer.save_state());
    put(run, "average", average_.save_state());
    put_tensors(run, "best", best_.tensors());
    if (rank_ > 0) {
      return run;
    }
    run.values["extras"] = nlohmann::json::object();
    for (const StatefulPart& extra : components_.stateful) {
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
  std::vector<std::string> restore(const SavedState& saved) {
    find_slices();
    const std::string before = kind_of(saved.values().at("optimizer"));
    if (const std::string now = kind_of(components_.optimizer.save_state().values); before != now) {
      ResumeCheck::refuse_resume(saved, concat("the optimizer was ", before, " and is ", now));
    }
    std::vector<std::string> warnings = restore_extras(saved);
    components_.optimizer.load_state(get(saved, "optimizer"));
    restore_model(saved);
    average_.load_state(get(saved, "average"));
    return warnings;
  }

  void restore_best(const SavedState& saved) { best_.load(get_tensors(saved, "best")); }

 private:
  void find_slices() {
    const NamedTensors& parameters = strategy_.parameters();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (const std::optional<FlatSlice> slice = strategy_.slice(i)) {
        sliced_[parameters[i].first] = {parameters[i].second, slice};
      }
    }
  }

  static bool is_empty(const State& state) { return state.values.empty() && state.tensors.empty(); }

  static std::string kind_of(const nlohmann::json& values) {
    return values.contains("kind") ? values.at("kind").dump() : "one of the user's own";
  }

  /// The sharded parameter that a key such as "<name>" or "<name>/exp_avg" is about, or null.
  const TensorShard* subject_of(const std::string& key) const {
    const auto found = sliced_.contains(key) ? sliced_.find(key) : sliced_.find(key.substr(0, key.rfind('/')));
    return found != sliced_.end() ? &found->second : nullptr;
  }

  void put(RunState& run, const std::string& part, const State& state) const {
    if (run.writers > 1 && state.values.contains("order")) {
      throw Error("a sharded optimizer cannot be saved by position: give it save_state and load_state, keyed by name");
    }
    run.values[part] = state.values;
    put_tensors(run, part, state.tensors);
  }

  void put_tensors(RunState& run, const std::string& part, const std::map<std::string, at::Tensor>& tensors) const {
    for (const auto& [key, tensor] : tensors) {
      const TensorShard* subject = subject_of(key);
      if (!tensor.defined() || (subject != nullptr ? subject->tensor.numel() == 0 : rank_ > 0)) {
        continue;
      }
      if (subject != nullptr && tensor.sizes() == subject->tensor.sizes()) {
        const bool whole = tensor.numel() == c10::multiply_integers(subject->slice->shape);
        run.parts[part][key] =
            whole ? TensorShard{tensor.view(subject->slice->shape)} : TensorShard{tensor, subject->slice};
      } else if (subject == nullptr || subject->slice->begin == 0) {
        run.parts[part][key] = {tensor};  // such as a count of steps, which each rank with a slice has
      }
    }
  }

  State get(const SavedState& saved, const std::string& part) const {
    return {saved.values().at(part), get_tensors(saved, part)};
  }

  std::map<std::string, at::Tensor> get_tensors(const SavedState& saved, const std::string& part) const {
    std::map<std::string, at::Tensor> tensors;
    for (const auto& [key, shape] : saved.shapes(part)) {
      const TensorShard* subject = subject_of(key);
      if (subject != nullptr && subject->tensor.numel() == 0) {
        continue;
      }
      const bool sliced = subject != nullptr && shape == subject->slice->shape && !key.ends_with("/step");
      tensors[key] =
          sliced ? saved.read_flat(part, key, subject->slice->begin, subject->tensor.numel()) : saved.read(part, key);
    }
    return tensors;
  }

  State model_state() const {
    State state{.values = {{"tied", nlohmann::json::object()}}};
    std::map<const void*, std::string> first_names;
    for (const auto& [name, tensor] : components_.module.state_dict()) {
      if (const auto [first, is_new] = first_names.emplace(tensor.unsafeGetTensorImpl(), name); is_new) {
        state.tensors[name] = sliced_.contains(name) ? sliced_.at(name).tensor : tensor;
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
      const std::string stored = tied.value(name, name);
      const at::Tensor value = sliced_.contains(name)
                                   ? saved.read_flat("model", stored, sliced_.at(name).slice->begin, tensor.numel())
                                   : saved.read("model", stored);
      if (value.sizes() != tensor.sizes() || !tensor.is_non_overlapping_and_dense()) {
        tensor.set_data(value.to(tensor.device()));  // a buffer that forward has resized, or an expanded one
      } else {
        write_values(tensor, value);
      }
    }
  }

  std::vector<std::string> restore_extras(const SavedState& saved) const {
    std::vector<std::string> warnings;
    nlohmann::json untaken = saved.values().at("extras");
    const std::map<std::string, Shape> shapes = saved.shapes("extras");
    for (const StatefulPart& extra : components_.stateful) {
      if (!untaken.contains(extra.name)) {
        if (rank_ == 0 && !is_empty(extra.save())) {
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

  Components& components_;
  const Strategy& strategy_;
  WeightEma& average_;
  BestWeights& best_;
  int rank_;
  std::map<std::string, TensorShard> sliced_;
};

}  // namespace etude::detail
