// What has been done to the module during a run that a new process would not do again: freezing, thawing, tying,
// and changes of mode.
#pragma once

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/tensor_memory.hpp"
#include "etude/core/module_view.hpp"
#include "etude/core/report.hpp"

namespace etude::detail {

class ModuleChanges {
 public:
  ModuleChanges(ModuleView module, const NamedTensors& weights) : module_(std::move(module)), weights_(weights) {}

  /// Takes the result of `save`, which `begin` then applies.
  void load(const nlohmann::json& saved) {
    loaded_ = saved.contains("requires_grad");
    toggled_ = saved.value("requires_grad", toggled_);
    shared_ = saved.value("shared_memory", shared_);
    switched_ = saved.value("training", switched_);
  }

  /// Whether the checkpoint has said what the run had frozen.
  bool loaded() const { return loaded_; }

  /// Call after `on_fit_begin`. What is frozen or in evaluation mode then is the program's setting, and later changes
  /// are the run's state.
  std::vector<Notice> begin() {
    std::map<std::string, std::vector<std::string>> restored;  // by what the run had done
    std::vector<bool> modes = module_.modes();
    const std::vector<std::string> names = module_.module_names();
    for (std::size_t i = 0; i < names.size(); ++i) {
      training_at_begin_[names[i]] = modes[i];
      if (switched_.contains(names[i]) && switched_.at(names[i]) != modes[i]) {
        modes[i] = !modes[i];
        restored[modes[i] ? "put in training mode" : "put in evaluation mode"].push_back(names[i]);
      }
    }
    module_.set_modes(modes);

    for (const auto& [name, weight] : weights_) {
      at_begin_.push_back(weight.requires_grad());
      if (toggled_.contains(name) && toggled_.at(name) != weight.requires_grad()) {
        weight.set_requires_grad(toggled_.at(name));
        restored[weight.requires_grad() ? "thawed" : "frozen"].push_back(name);
      }
    }
    std::vector<Notice> notices;
    notices.reserve(restored.size());
    for (const auto& [change, parts] : restored) {
      notices.push_back(
          {.message = concat("the run had ", change, " ", list_of(parts, 5), " on its way, and goes on so")});
    }
    return notices;
  }

  /// Call before each update. After a resume, refuses the first update if weights that were tied are no longer tied.
  void require_ties() {
    if (shared_.empty()) {
      return;
    }
    const auto now = sharing_memory(weights_);
    for (const auto& pair : std::exchange(shared_, {})) {
      if (std::ranges::find(now, pair) == now.end()) {
        throw InputError(concat("'", pair.first, "' and '", pair.second, "' shared their memory when the checkpoint ",
                                "was saved, and do not now: tie them again before fit, or in on_fit_begin"));
      }
    }
  }

  nlohmann::json save() {
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      const auto& [name, weight] = weights_[i];
      if (toggled_.contains(name) || weight.requires_grad() != at_begin_[i]) {
        toggled_[name] = weight.requires_grad();
      }
    }
    const std::vector<bool> modes = module_.modes();
    const std::vector<std::string> names = module_.module_names();
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (switched_.contains(names[i]) || training_at_begin_.try_emplace(names[i], true).first->second != modes[i]) {
        switched_[names[i]] = modes[i];
      }
    }
    const auto shared = shared_.empty() ? sharing_memory(weights_) : shared_;
    return {{"requires_grad", toggled_}, {"shared_memory", shared}, {"training", switched_}};
  }

 private:
  ModuleView module_;
  const NamedTensors& weights_;
  bool loaded_ = false;
  std::vector<bool> at_begin_;
  std::map<std::string, bool> toggled_;
  std::map<std::string, bool> training_at_begin_;
  std::map<std::string, bool> switched_;
  std::vector<std::pair<std::string, std::string>> shared_;  // the checkpoint's, until they have been checked
};

}  // namespace etude::detail
