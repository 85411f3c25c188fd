// Takes the weights to serve from two modules: the model before training, and after it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "etude/core/module_view.hpp"
#include "etude/exported/exported_module.hpp"
#include "etude/serving/detail/pairing.hpp"
#include "etude/serving/tuned_weights.hpp"

namespace etude {

/// What `tuned_weights` cannot find out from the modules.
struct MergeOptions {
  /// Modules and tensors that only training reads, named as in a ParamGroup. Served files need not hold them.
  std::vector<std::string> training_only{};
  /// The factor of each LoRA adapter, usually alpha / rank. An exported module's graph has its own.
  std::optional<double> lora_scale{};
};

/// The weights of `start`, which are in the served file, and those of `tuned`, with peft's or FunASR's LoRA merged. The
/// modules are exported, TorchScript or torch::nn modules on any device, and stay as they are. Use the result before
/// `tuned` trains further, since it shares the modules' memory. An exported module's graphs tell which weights
/// inference reads. Throws InputError if the two are different models, a trained weight is not finite, or an adapter
/// cannot be merged.
template <class Start, class Tuned>
TunedWeights tuned_weights(const Start& start, const Tuned& tuned, const MergeOptions& options = {}) {
  const ModuleView view(tuned);
  std::vector<std::string> names = detail::names_of(view.all_parameters());
  for (const auto& buffer : view.all_buffers()) {
    names.push_back(buffer.first);
  }
  detail::require_matches("training_only", options.training_only, names);
  detail::Branches branches;
  detail::LoraSettings settings;
  if constexpr (std::convertible_to<decltype(tuned), const ExportedModule&>) {
    const ExportedModule& exported = tuned;
    branches = detail::with_tied_names(detail::branches_of(*exported), view);
    settings = [&options, exported](const std::string& layer) {
      const detail::LoraSetting own = detail::lora_setting_of(*exported, layer);
      return detail::LoraSetting{own.scale ? own.scale : options.lora_scale, own.rows};
    };
  } else {
    settings = [&](const std::string& /*layer*/) { return detail::LoraSetting{options.lora_scale}; };
    std::erase_if(names, [](const std::string& name) { return name.ends_with("num_batches_tracked"); });
    branches["model"] = {names.begin(), names.end()};
  }
  for (auto& branch : branches) {
    std::erase_if(branch.second,
                  [&](const std::string& name) { return detail::any_matches(options.training_only, name); });
  }
  return detail::pair_weights(ModuleView(start), view, settings, branches);
}

}  // namespace etude
