// One view of a torch::nn module or a TorchScript module, for the code that need not know which it has.
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/core/state.hpp"

namespace etude {

/// Marks a buffer as one that is not saved, as Python's `persistent=False` does, and gives it back:
/// `register_buffer("table", etude::non_persistent(table))`. No checkpoint or export holds it, and no load asks for it.
at::Tensor non_persistent(at::Tensor buffer);

/// The user's module, of either kind. Copies share the module.
class ModuleView {
 public:
  /// Of a module holder. Throws Error if it is empty.
  template <class Impl>
  explicit ModuleView(const torch::nn::ModuleHolder<Impl>& holder)
      : ModuleView(holder.is_empty() ? nullptr : holder.ptr()) {}
  /// Of a module by its pointer. Throws Error if it is null.
  explicit ModuleView(std::shared_ptr<torch::nn::Module> module);
  /// Of a TorchScript module.
  explicit ModuleView(const torch::jit::Module& module) : script_(module) {}

  /// Every parameter, frozen ones too. A tied weight appears once, under its first name.
  NamedTensors parameters() const { return without_repeats(all_parameters()); }

  /// Every buffer, once.
  NamedTensors buffers() const { return without_repeats(all_buffers()); }

  /// The parameters, with a tied tensor under each of its names.
  NamedTensors all_parameters() const;
  /// The buffers, with a tied tensor under each of its names.
  NamedTensors all_buffers() const;

  /// What Python's `state_dict()` holds: parameters and persistent buffers, a tied weight under each of its names.
  NamedTensors state_dict() const;

  /// Each submodule's name and the name of its type, without a namespace or LibTorch's "Impl".
  std::map<std::string, std::string> module_types() const;

  /// The module's address, which all views of one module share.
  const void* address() const { return script_ ? static_cast<const void*>(script_->_ivalue().get()) : native_.get(); }

  /// Appends the address of each parameter and buffer, which tells cheaply whether any has been added or replaced.
  void list_tensors(detail::Internal key, std::vector<const void*>& addresses) const;

  /// The TorchScript module; nothing for a torch::nn module.
  const std::optional<torch::jit::Module>& script(detail::Internal /*key*/) const { return script_; }

  /// Moves the module, unless it is there already.
  void to(at::Device device);

  /// Puts the whole module in training or in evaluation mode.
  void train(bool on);

  /// Whether each module is in training mode: the root, then the others, parents first.
  std::vector<bool> modes() const;

  /// The modules' names, in the order of `modes`. The root's name is empty.
  std::vector<std::string> module_names() const;

  /// Restores the modes that `modes` gave.
  void set_modes(const std::vector<bool>& modes);

 private:
  template <class Visit>
  void for_each_module(const Visit& visit) const {
    if (script_) {
      for (torch::jit::Module module : script_->modules()) {
        visit(module);
      }
    } else {
      native_->apply([&](torch::nn::Module& module) { visit(module); });
    }
  }

  static NamedTensors without_repeats(NamedTensors tensors);

  std::shared_ptr<torch::nn::Module> native_;
  std::optional<torch::jit::Module> script_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/core/detail/module_view_impl.hpp"
#endif
