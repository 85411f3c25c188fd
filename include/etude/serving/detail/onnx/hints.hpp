// What the names and nodes that PyTorch's exporters write say about the weight in a tensor.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/serving/detail/match/served_tensor.hpp"
#include "etude/serving/detail/onnx/model.hpp"

namespace etude::detail::onnx {

/// The module that made a node. The TorchScript exporter calls a node "/encoder/layers/layers.0/norm/Mul".
inline std::string module_of(const Node& node) {
  constexpr std::size_t kLongest = 1024;
  if (!node.module.empty() || !node.name.starts_with('/') || node.name.size() > kLongest) {
    return std::string(node.module.size() > kLongest ? "" : node.module);
  }
  const std::vector<std::string> parts = split(node.name.substr(1), '/');
  std::string module;
  for (std::size_t i = 0; i + 1 < parts.size(); ++i) {
    if (!parts[i + 1].starts_with(parts[i] + ".")) {
      module += (module.empty() ? "" : ".") + parts[i];
    }
  }
  return module;
}

/// PyTorch's name for the parameter that an operator takes in this place; empty if there is none.
inline std::string_view role_of(std::string_view op, std::size_t slot) {
  constexpr std::array<std::string_view, 5> kAffine{"", "weight", "bias", "running_mean", "running_var"};
  constexpr std::array<std::string_view, 9> kLayers{"BatchNormalization",
                                                    "Conv",
                                                    "ConvTranspose",
                                                    "Gemm",
                                                    "GroupNormalization",
                                                    "LayerNormalization",
                                                    "MatMul",
                                                    "PRelu",
                                                    "RMSNormalization"};
  if (std::ranges::find(kLayers, op) != kLayers.end()) {
    return slot < kAffine.size() ? kAffine[slot] : "";
  }
  if (op == "Add" && slot < 2) {
    return "bias";
  }
  const bool is_integer = op == "MatMulInteger" || op == "ConvInteger";
  return (op == "Mul" && slot < 2) || (op == "Gather" && slot == 0) || (is_integer && slot == 1) ? "weight" : "";
}

/// GroupNorm is exported as an InstanceNormalization with ones and zeros, before the layer's own weight and bias.
inline bool takes_constants(std::string_view op, std::size_t slot) {
  return op == "InstanceNormalization" ||
         ((op == "LSTM" || op == "DynamicQuantizeLSTM" || op == "GRU" || op == "RNN") && slot >= 5);
}

/// A module's later calls are named "norm_1", "norm_2" and so on.
inline std::string without_call_number(std::string module) {
  const std::size_t last = module.find_last_not_of("0123456789");
  if (last != std::string::npos && last + 1 < module.size() && module[last] == '_') {
    module.resize(last);
  }
  return module;
}

/// A name without what onnxruntime's quantizer appends.
inline std::string_view float_name(std::string_view name) {
  for (const std::string_view suffix : {"_quantized", "_Transposed"}) {
    name.remove_suffix(name.ends_with(suffix) ? suffix.size() : 0);
  }
  return name;
}

/// One use for each reader. A name counts only if all who read by that name are in one module.
inline std::vector<TensorUse> uses_of(const Constant& constant) {
  struct Name {
    std::pair<std::string, bool> reader;
    bool is_shared = false;
  };
  std::map<std::string_view, Name> names;
  std::vector<TensorUse> uses;
  for (const Reader& reader : constant.readers) {
    const std::string module = reader.node ? module_of(*reader.node) : "";
    const std::string_view op = reader.node ? reader.node->op : "";
    const std::string_view role = role_of(op, reader.slot);
    uses.push_back({.scoped_name = module.empty() || role.empty() ? "" : concat(module, ".", role),
                    .takes_constants = takes_constants(op, reader.slot)});
    const Name own{{without_call_number(module), uses.back().takes_constants}};
    const auto [name, is_new] = names.try_emplace(reader.input, own);
    name->second.is_shared |= !is_new && (module.empty() || name->second.reader != own.reader);
  }
  for (std::size_t i = 0; i < uses.size(); ++i) {
    const std::string_view input = constant.readers[i].input;
    uses[i].name = names.at(input).is_shared ? "" : float_name(input);
  }
  return uses;
}

/// The TorchScript exporter keeps what it folds from weights in initializers called "onnx::MatMul_12", and all else in
/// Constant nodes. Its old versions, which name no node after a module, did not keep the two apart.
inline Origin origin_of(const Constant& constant) {
  const auto is_named_by_module = [](const Reader& reader) {
    return reader.node != nullptr && reader.node->name.starts_with('/');
  };
  return constant.is_initializer && constant.name.starts_with("onnx::") &&
                 std::ranges::any_of(constant.readers, is_named_by_module)
             ? Origin::weights
             : Origin::unknown;
}

/// All that the matcher needs but the values.
inline ServedTensor describe(const Constant& constant) {
  ServedTensor tensor{.name = std::string(constant.name),
                      .shape = constant.shape,
                      .dtype = constant.dtype,
                      .uses = uses_of(constant),
                      .origin = origin_of(constant)};
  for_each_listed(constant.folded_from, [&](std::string_view name) {
    if (!name.empty()) {
      tensor.folded_from.emplace_back(name);
    }
  });
  return tensor;
}

}  // namespace etude::detail::onnx
