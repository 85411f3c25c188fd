// The definitions for etude/core/module_view.hpp.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "etude/core/module_view.hpp"

namespace etude {

ETUDE_INLINE ModuleView::ModuleView(std::shared_ptr<torch::nn::Module> module) : native_(std::move(module)) {
  if (!native_) {
    throw Error("the model is an empty holder or a null pointer: construct the module before the trainer");
  }
}

ETUDE_INLINE NamedTensors ModuleView::state_dict() const {
  NamedTensors all = all_parameters();
  for (auto& buffer : all_buffers()) {
    all.push_back(std::move(buffer));
  }
  return all;
}

ETUDE_INLINE std::map<std::string, std::string> ModuleView::module_types() const {
  std::map<std::string, std::string> types;
  const auto add = [&](const std::string& name, std::string type) {
    type = type.substr(0, type.find('<'));
    type = type.substr(type.find_last_of(".:") + 1);
    if (!name.empty()) {
      types[name] = type.ends_with("Impl") ? type.substr(0, type.size() - 4) : type;
    }
  };
  if (script_) {
    for (const auto& entry : script_->named_modules()) {
      add(entry.name, entry.value.type()->name().value().name());
    }
  } else {
    native_->apply([&](const std::string& name, const torch::nn::Module& module) { add(name, module.name()); });
  }
  return types;
}

ETUDE_INLINE void ModuleView::to(at::Device device) {
  if (std::ranges::all_of(state_dict(), [&](const auto& entry) { return entry.second.device() == device; })) {
    return;
  }
  if (script_) {
    script_->to(device);
  } else {
    native_->to(device);
  }
}

ETUDE_INLINE std::vector<bool> ModuleView::modes() const {
  std::vector<bool> modes;
  for_each_module([&](auto& module) { modes.push_back(module.is_training()); });
  return modes;
}

ETUDE_INLINE void ModuleView::set_modes(const std::vector<bool>& modes) {
  std::size_t next = 0;
  for_each_module([&](auto& module) {
    if (next < modes.size() && module.is_training() != modes[next]) {
      set_mode(module, modes[next]);
    }
    ++next;
  });
}

/// Freezing takes a module's mode away, and its own `train` then fails.
ETUDE_INLINE void ModuleView::set_mode(const torch::jit::Module& root, bool training) {
  for (torch::jit::Module module : root.modules()) {
    if (module.hasattr("training")) {
      module.setattr("training", training);
    }
  }
}

ETUDE_INLINE NamedTensors ModuleView::all_parameters() const {
  return script_ ? listed(script_->named_parameters()) : listed(native_->named_parameters());
}

ETUDE_INLINE NamedTensors ModuleView::all_buffers() const {
  return script_ ? listed(script_->named_buffers()) : listed(native_->named_buffers());
}

ETUDE_INLINE NamedTensors ModuleView::without_repeats(NamedTensors tensors) {
  std::unordered_set<const void*> seen;
  std::erase_if(tensors, [&](const auto& entry) { return !seen.insert(entry.second.unsafeGetTensorImpl()).second; });
  return tensors;
}

namespace detail {

ETUDE_INLINE ModeScope::ModeScope(ModuleView module, bool training)
    : module_(std::move(module)), before_(module_.modes()) {
  // A module that is in training mode already keeps the parts that its owner has put in evaluation mode.
  if (!training || !before_.front()) {
    module_.train(training);
  }
}

}  // namespace detail
}  // namespace etude
