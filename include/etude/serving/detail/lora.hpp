// Merges peft's and FunASR's LoRA layers into the weights of the base model.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/module_view.hpp"

namespace etude::detail {

/// What a LoRA layer's tensors do not tell.
struct LoraSetting {
  /// The factor of B A; nothing if it is unknown.
  std::optional<double> scale{};
  /// For FunASR's MergedLinear, the mask of the output rows that have an adapter.
  at::Tensor rows{};
};
using LoraSettings = std::function<LoraSetting(const std::string& layer)>;

/// A tensor of the base model, where its module has it.
struct BaseTensor {
  std::string name{};
  std::string name_in_module{};
  at::Tensor values{};
  bool is_buffer = false;
};

class LoraMerger {
 public:
  /// The module's parameters and buffers without the adapters. Names that were tied and have no adapter give one
  /// tensor.
  static std::vector<BaseTensor> merged(const ModuleView& module, const LoraSettings& settings) {
    const LoraMerger merger(module);
    std::vector<BaseTensor> tensors;
    std::set<std::string> merged_layers;
    for (const auto& [name, tensor] : module.all_parameters()) {
      if (part_at(name, "lora_") != std::string::npos || merger.is_replaced(name)) {
        continue;
      }
      const std::optional<std::string> layer = merger.layer_of(name);
      tensors.push_back({merger.base_name(name), name, layer ? merger.sum(*layer, tensor, settings(*layer)) : tensor});
      if (layer) {
        merged_layers.insert(*layer);
      }
    }
    for (const auto& [layer, adapter] : merger.adapters_) {
      if (!merged_layers.contains(layer)) {
        refuse(layer, "the layer has no weight");
      }
    }
    for (const auto& [name, tensor] : module.all_buffers()) {
      if (!merger.is_replaced(name)) {
        tensors.push_back({merger.base_name(name), name, tensor, /*is_buffer=*/true});
      }
    }
    return tensors;
  }

 private:
  struct Adapter {
    at::Tensor a;
    at::Tensor b;
    /// Whether the layer's weight has a row for each input.
    bool transposed = false;
  };

  explicit LoraMerger(const ModuleView& module) {
    const std::map<std::string, std::string> types = module.module_types();
    const auto is = [&](const std::string& name, const char* type) {
      return types.contains(name) && types.at(name) == type;
    };
    for (const auto& [name, tensor] : module.all_parameters()) {
      const std::size_t start = part_at(name, "lora_");
      if (start == std::string::npos) {
        continue;
      }
      const std::string layer = name.substr(0, start == 0 ? 0 : start - 1);
      // FunASR has lora_A, and peft lora_A.ADAPTER.weight or lora_embedding_A.ADAPTER.
      const std::vector<std::string> parts = split(name.substr(start), '.');
      const bool is_table = parts[0] == "lora_embedding_A" || parts[0] == "lora_embedding_B";
      const bool is_matrix = (parts[0] == "lora_A" || parts[0] == "lora_B") &&
                             (parts.size() == 1 || (parts.size() == 3 && parts[2] == "weight"));
      Adapter& adapter = adapters_[layer];
      at::Tensor& matrix = parts[0].ends_with('A') ? adapter.a : adapter.b;
      if ((!is_table && !is_matrix) || matrix.defined()) {
        refuse(layer, "it has " + name.substr(start) + ", and only one plain adapter can be merged");
      }
      matrix = tensor;
      adapter.transposed = is_table || is(layer, "Embedding") || is(joined(layer, "base_layer"), "Conv1D");
      is_peft_ = is_peft_ || parts.size() > 1;
    }
  }

  [[noreturn]] static void refuse(const std::string& layer, const std::string& reason) {
    throw InputError("cannot merge the LoRA adapter of '" + layer + "', since " + reason +
                     ": merge the adapter in Python, and export the served file there");
  }

  static std::string joined(const std::string& layer, const std::string& part) {
    return layer.empty() ? part : layer + "." + part;
  }

  /// Where the first part of a dotted name that starts with `text` begins.
  static std::size_t part_at(const std::string& name, const std::string& text) { return ("." + name).find("." + text); }

  /// peft trains a copy of each module in `modules_to_save`, and keeps the original unused.
  bool is_replaced(const std::string& name) const {
    return is_peft_ && part_at(name, "original_module.") != std::string::npos;
  }

  std::string base_name(std::string name) const {
    if (!is_peft_) {
      return name;
    }
    for (const std::string wrapper : {"base_model.model.", "base_layer."}) {
      if (const std::size_t start = part_at(name, wrapper); start != std::string::npos) {
        name.erase(start, wrapper.size());
      }
    }
    if (const std::size_t start = part_at(name, "modules_to_save."); start != std::string::npos) {
      name.erase(start, name.find('.', name.find('.', start) + 1) + 1 - start);
    }
    return name;
  }

  std::optional<std::string> layer_of(const std::string& weight) const {
    for (const auto& entry : adapters_) {
      if (weight == joined(entry.first, "weight") || weight == joined(entry.first, "base_layer.weight")) {
        return entry.first;
      }
    }
    return std::nullopt;
  }

  /// B A. A MergedLinear stacks one pair of matrices for each of its adapted parts.
  static at::Tensor product(const std::string& layer, const Adapter& adapter) {
    if (!adapter.a.defined() || !adapter.b.defined() || adapter.a.dim() < 2 || adapter.b.dim() < 2) {
      refuse(layer, "one of its two matrices is missing");
    }
    const at::Tensor a = adapter.a.detach().to(at::kCPU, at::kFloat).flatten(1);
    const at::Tensor b = adapter.b.detach().to(at::kCPU, at::kFloat).flatten(1);
    const std::int64_t rank = b.size(1);
    if (a.numel() == 0 || b.numel() == 0 || a.size(0) % rank != 0 || b.size(0) % (a.size(0) / rank) != 0) {
      refuse(layer, "its two matrices do not fit each other");
    }
    const std::int64_t parts = a.size(0) / rank;
    const at::Tensor product = at::bmm(b.reshape({parts, -1, rank}), a.reshape({parts, rank, -1})).flatten(0, 1);
    return adapter.transposed ? product.t() : product;
  }

  at::Tensor sum(const std::string& layer, const at::Tensor& weight, const LoraSetting& setting) const {
    at::Tensor change = product(layer, adapters_.at(layer));
    if (!change.any().item<bool>()) {
      return weight.detach();  // a tensor of its own, since the adapter unties the weight
    }
    if (!setting.scale) {
      throw InputError("the factor of the LoRA adapter of '" + layer + "' is not known: give it as lora_scale");
    }
    if (const at::Tensor& rows = setting.rows; rows.defined() && weight.dim() == 2 && rows.dim() == 1 &&
                                               rows.size(0) == weight.size(0) &&
                                               rows.sum().item<std::int64_t>() == change.size(0)) {
      change = at::zeros({rows.size(0), change.size(1)}).index_copy_(0, rows.nonzero().flatten(), change);
    }
    if (change.numel() != weight.numel() || (weight.dim() == 2 && change.sizes() != weight.sizes())) {
      refuse(layer, concat("it changes ", change.sizes(), " of a weight of ", weight.sizes()));
    }
    const at::Tensor base = weight.detach().cpu();
    return (base + change.reshape(base.sizes()) * *setting.scale).to(base.scalar_type());
  }

  std::map<std::string, Adapter> adapters_;
  bool is_peft_ = false;
};

}  // namespace etude::detail
