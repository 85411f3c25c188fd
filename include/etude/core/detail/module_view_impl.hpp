// The definitions for etude/core/module_view.hpp.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <iterator>
#include <unordered_set>

#include "etude/core/detail/tensor_memory.hpp"
#include "etude/core/module_view.hpp"

namespace etude {
namespace detail {

/// Reads a module's own parameters without the copy that `named_parameters` makes.
struct OwnParameters : torch::nn::Module {
  static const auto& of(const torch::nn::Module& module) { return module.*&OwnParameters::parameters_; }
};

inline void list_native_tensors(const torch::nn::Module& module, std::vector<const void*>& addresses) {
  for (const auto& item : OwnParameters::of(module)) {
    addresses.push_back(item.value().unsafeGetTensorImpl());
  }
  for (const auto& item : module.named_buffers(/*recurse=*/false)) {
    addresses.push_back(item.value().unsafeGetTensorImpl());
  }
  for (const auto& child : module.children()) {
    list_native_tensors(*child, addresses);
  }
}

inline void list_script_tensors(const c10::ivalue::Object& module, std::vector<const void*>& addresses) {
  const c10::ClassTypePtr type = module.type();
  for (std::size_t slot = 0; slot < type->numAttributes(); ++slot) {
    const c10::IValue& value = module.getSlot(slot);
    if (value.isModule()) {
      list_script_tensors(value.toObjectRef(), addresses);
    } else if (value.isTensor() && (type->is_parameter(slot) || type->is_buffer(slot))) {
      addresses.push_back(value.unsafeToTensorImpl());
    }
  }
}

template <class Entries>
NamedTensors listed_tensors(const Entries& entries) {
  NamedTensors tensors;
  for (const auto& entry : entries) {
    if constexpr (requires { entry.key(); }) {
      tensors.emplace_back(entry.key(), entry.value());
    } else {
      tensors.emplace_back(entry.name, entry.value);
    }
  }
  std::erase_if(tensors, [](const auto& entry) { return !entry.second.defined(); });
  return tensors;
}

inline void set_mode(torch::nn::Module& module, bool training) { module.train(training); }

/// Freezing takes a module's mode away, and its own `train` then fails.
inline void set_mode(const torch::jit::Module& root, bool training) {
  for (torch::jit::Module module : root.modules()) {
    if (module.hasattr("training")) {
      module.setattr("training", training);
    }
  }
}

}  // namespace detail

ETUDE_INLINE at::Tensor non_persistent(at::Tensor buffer) {
  torch::autograd::impl::set_name(buffer, detail::kNonPersistent);
  return buffer;
}

ETUDE_INLINE ModuleView::ModuleView(std::shared_ptr<torch::nn::Module> module) : native_(std::move(module)) {
  if (!native_) {
    throw Error("the model is an empty holder or a null pointer: construct the module before the trainer");
  }
}

ETUDE_INLINE NamedTensors ModuleView::state_dict() const {
  NamedTensors all = all_parameters();
  for (auto& buffer : all_buffers()) {
    if (detail::is_persistent(buffer.second)) {
      all.push_back(std::move(buffer));
    }
  }
  return all;
}

ETUDE_INLINE void ModuleView::list_tensors(detail::Internal /*key*/, std::vector<const void*>& addresses) const {
  if (script_) {
    detail::list_script_tensors(*script_->_ivalue(), addresses);
  } else {
    detail::list_native_tensors(*native_, addresses);
  }
}

ETUDE_INLINE std::vector<std::string> ModuleView::module_names() const {
  std::vector<std::string> names;
  if (script_) {
    for (const auto& entry : script_->named_modules()) {
      names.push_back(entry.name);
    }
  } else {
    native_->apply([&](const std::string& name, const torch::nn::Module& /*module*/) { names.push_back(name); });
  }
  return names;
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
  NamedTensors moving = parameters();
  std::ranges::copy(buffers(), std::back_inserter(moving));
  std::erase_if(moving, [&](const auto& entry) { return entry.second.device() == device; });
  if (moving.empty()) {
    return;
  }
  detail::require_own_memory(moving, "moving the model to " + device.str());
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
      detail::set_mode(module, modes[next]);
    }
    ++next;
  });
}

ETUDE_INLINE void ModuleView::train(bool on) {
  if (script_) {
    detail::set_mode(*script_, on);
  } else {
    detail::set_mode(*native_, on);
  }
}

ETUDE_INLINE NamedTensors ModuleView::all_parameters() const {
  return script_ ? detail::listed_tensors(script_->named_parameters())
                 : detail::listed_tensors(native_->named_parameters());
}

ETUDE_INLINE NamedTensors ModuleView::all_buffers() const {
  return script_ ? detail::listed_tensors(script_->named_buffers()) : detail::listed_tensors(native_->named_buffers());
}

ETUDE_INLINE NamedTensors ModuleView::without_repeats(NamedTensors tensors) {
  std::unordered_set<const void*> seen;
  std::erase_if(tensors, [&](const auto& entry) { return !seen.insert(entry.second.unsafeGetTensorImpl()).second; });
  return tensors;
}

}  // namespace etude
