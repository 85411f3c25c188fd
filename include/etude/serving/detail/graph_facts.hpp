// What an export's graphs tell about its weights: which of them inference reads, and how LoRA is applied.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "etude/exported/detail/bound_program.hpp"
#include "etude/exported/exported_module.hpp"
#include "etude/serving/detail/lora.hpp"
#include "etude/speech/description.hpp"

namespace etude::detail {

using NameSet = std::set<std::string>;
/// The tensors that each branch of a model reads in inference, by their names in the module.
using Branches = std::map<std::string, NameSet>;

/// The parameters and buffers on which a graph's outputs depend. `counts(place)` picks the outputs.
template <class Counts>
NameSet weights_behind(const pt2::BoundProgram& program, const Counts& counts) {
  const pt2::Graph& graph = program.graph();
  const pt2::Aliases aliases(graph);
  std::vector<bool> needed(graph.slots);
  const auto need = [&](pt2::Slot slot) { needed[aliases.root(slot)] = true; };
  const auto is_needed = [&](pt2::Slot slot) -> bool { return needed[aliases.root(slot)]; };
  for (std::size_t place = 0; place < graph.outputs.size(); ++place) {
    if (counts(place)) {
      std::ranges::for_each(pt2::slots_in(graph.outputs[place]), need);
    }
  }
  for (std::size_t place = graph.nodes.size(); place-- > 0;) {
    const pt2::Node& node = graph.nodes[place];
    const std::vector<pt2::Slot> reads = node.reads();
    const bool changes_needed = node.schema && node.schema->is_mutable() && !reads.empty() && is_needed(reads.front());
    if (changes_needed || std::ranges::any_of(node.writes(), is_needed)) {
      std::ranges::for_each(reads, need);
    }
  }
  NameSet names;
  for (const auto& [key, place] : program.program().places()) {
    if (!key.starts_with("user_input ") && is_needed(graph.inputs[place])) {
      names.insert(key.substr(key.find(' ') + 1));
    }
  }
  return names;
}

inline NameSet weights_behind(const pt2::BoundProgram& program) {
  return weights_behind(program, [](std::size_t /*place*/) { return true; });
}

inline const pt2::BoundProgram& evaluation_of(const ExportedModuleImpl& module) {
  return module.program({}, module.has_graph("eval") ? "eval" : "model");
}

/// A value in an export's metadata, or null.
inline nlohmann::json metadata_at(const ExportedModuleImpl& module, const std::string& pointer) {
  const nlohmann::json::json_pointer place(pointer);
  return module.metadata().contains(place) ? module.metadata().at(place) : nlohmann::json();
}

/// Without decoding graphs, the evaluation graph stands in. In a FunASR model, the decoder's branch ends in `loss_att`.
inline NameSet weights_behind_loss(const ExportedModuleImpl& module) {
  const nlohmann::json outputs = metadata_at(module, "/outputs");
  const auto attention =
      static_cast<std::size_t>(std::distance(outputs.begin(), std::ranges::find(outputs, "loss_att")));
  if (description_of(module).get("toolkit", std::string()) != "funasr" || attention == outputs.size()) {
    return weights_behind(evaluation_of(module));
  }
  NameSet names = weights_behind(evaluation_of(module), [&](std::size_t place) { return place == attention; });
  if (std::ranges::any_of(names, [](const std::string& name) { return name.starts_with("predictor."); })) {
    // A Paraformer's sampler embeds the transcript in evaluation too, which the graph cannot tell from inference.
    std::erase_if(names, [](const std::string& name) { return name.starts_with("decoder.embed."); });
  }
  return names;
}

inline Branches branches_of(const ExportedModuleImpl& module) {
  NameSet decoder;
  if (module.has_graph("encode") && module.has_graph("decode")) {
    const bool gives_ctc = metadata_at(module, "/decoding/ctc") == true;
    decoder = weights_behind(module.program({}, "encode"), [&](std::size_t place) { return !gives_ctc || place != 1; });
    decoder.merge(weights_behind(module.program({}, "decode")));
  } else {
    decoder = weights_behind_loss(module);
  }
  if (!module.has_graph("ctc")) {
    return {{"model", decoder}};
  }
  const NameSet ctc = weights_behind(module.program({}, "ctc"));
  return std::ranges::includes(ctc, decoder) ? Branches{{"CTC", ctc}} : Branches{{"CTC", ctc}, {"decoder", decoder}};
}

/// Adds the constant factors of the multiplications that this submodule makes itself.
inline void collect_factors(const pt2::Graph& graph, const std::string& layer, std::set<double>& factors) {
  for (const pt2::Node& node : graph.nodes) {
    for (const auto& nested : node.graphs) {
      collect_factors(*nested, layer, factors);
    }
    if (node.calls.empty() || node.calls.back().path != layer || !node.target.starts_with("torch.ops.aten.mul.") ||
        node.operands.size() != 2) {
      continue;
    }
    if (const c10::IValue& factor = node.operands[1].constant; factor.isScalar()) {
      factors.insert(factor.toScalar().toDouble());
    } else if (factor.isTensor() && factor.toTensor().numel() == 1) {
      factors.insert(factor.toTensor().item<double>());
    }
  }
}

/// Whether an operator such as `add` or `addmm` scales one of its terms.
inline bool has_alpha(const pt2::Node& node) {
  const std::optional<int> place = node.schema ? node.schema->argumentIndexWithName("alpha") : std::nullopt;
  if (!place) {
    return false;
  }
  const c10::IValue& alpha = node.operands.at(*place).constant;
  return !alpha.isScalar() || !alpha.toScalar().equal(1);
}

/// Whether this submodule runs, and scales nothing. An export leaves out a multiplication by 1.
inline bool runs_unscaled(const pt2::Graph& graph, const std::string& layer) {
  bool runs = false;
  for (const pt2::Node& node : graph.nodes) {
    if (std::ranges::none_of(node.calls, [&](const auto& call) { return call.path == layer; })) {
      continue;
    }
    const auto is = [&](const char* name) { return node.target.starts_with(concat("torch.ops.aten.", name)); };
    if (is("mul") || is("div") || has_alpha(node) || !node.graphs.empty()) {
      return false;
    }
    runs = true;
  }
  return runs;
}

/// The constant mask that this submodule reads, if there is one.
inline at::Tensor mask_in(const pt2::BoundProgram& program, const std::string& layer) {
  const pt2::Graph& graph = program.graph();
  const pt2::Values arguments = program.arguments();
  for (const pt2::Node& node : graph.nodes) {
    if (node.calls.empty() || node.calls.back().path != layer) {
      continue;
    }
    for (const pt2::Slot slot : node.reads()) {
      const auto place = static_cast<std::size_t>(std::ranges::find(graph.inputs, slot) - graph.inputs.begin());
      if (place < graph.inputs.size() && arguments[place].isTensor() &&
          arguments[place].toTensor().scalar_type() == at::kBool) {
        return arguments[place].toTensor().cpu();
      }
    }
  }
  return {};
}

/// The graph has the factor that training applied, whichever rule of alpha, rank, rslora and patterns gave it.
inline LoraSetting lora_setting_of(const ExportedModuleImpl& module, const std::string& layer) {
  std::set<double> factors;
  collect_factors(evaluation_of(module).graph(), layer, factors);
  if (runs_unscaled(evaluation_of(module).graph(), layer)) {
    factors.insert(1);
  }
  return {.scale = factors.size() == 1 ? std::optional(*factors.begin()) : std::nullopt,
          .rows = mask_in(evaluation_of(module), layer)};
}

}  // namespace etude::detail
