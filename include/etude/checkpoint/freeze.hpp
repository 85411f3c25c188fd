// Chooses which parameters a fine-tuning run trains.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "etude/core/detail/tensor_memory.hpp"
#include "etude/core/module_view.hpp"

namespace etude {

/// Which biases are trained beside LoRA's own parameters.
enum class LoraBias : std::uint8_t {
  none,       ///< no bias
  all,        ///< every parameter with "bias" in its name
  lora_only,  ///< the bias of each layer that has a LoRA parameter
};

/// The options of `freeze`.
struct FreezeOptions {
  /// Parameters or modules, named as in a ParamGroup.
  std::vector<std::string> freeze_param{};
  /// Freeze each parameter whose name has neither "lora_" nor, as in FunASR, "cif".
  bool lora_only = false;
  /// With `lora_only`, the biases that are trained too.
  LoraBias lora_bias = LoraBias::none;
};

/// Stops the chosen parameters from being trained, and has `fit` keep the statistics of the chosen BatchNorm layers.
/// Dropout goes on. Throws InputError for a pattern that names nothing, or `lora_only` without LoRA layers.
template <class Module>
void freeze(const Module& module, const FreezeOptions& options) {
  const NamedTensors tensors = ModuleView(module).state_dict();
  const std::vector<std::string> names = detail::names_of(tensors);
  detail::require_matches("freeze_param", options.freeze_param, names);
  detail::require_option(options.lora_only || options.lora_bias == LoraBias::none, "lora_bias", "set",
                         "none unless lora_only is on");
  if (options.lora_only &&
      !std::ranges::any_of(names, [](auto& name) { return detail::name_matches("*lora_*", name); })) {
    throw InputError("lora_only is on, but no parameter has 'lora_' in its name: add LoRA layers, or turn it off");
  }
  const auto is_trained_by_lora = [&](const std::string& name) {
    const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
    if (has("lora_") || has("cif") || (options.lora_bias == LoraBias::all && has("bias"))) {
      return true;
    }
    const std::string layer = name.substr(0, name.rfind('.') + 1);
    return options.lora_bias == LoraBias::lora_only && name == layer + "bias" &&
           std::ranges::any_of(names, [&](const std::string& other) { return other.starts_with(layer + "lora_"); });
  };
  for (const auto& [name, tensor] : tensors) {
    if (detail::any_matches(options.freeze_param, name) || (options.lora_only && !is_trained_by_lora(name))) {
      tensor.set_requires_grad(false);
      if (name.ends_with(".running_mean")) {
        torch::autograd::impl::set_name(tensor, detail::kFrozenStatistics);
      }
    }
  }
}

}  // namespace etude
