// Gives a weight to a mean over labels in a file that names none, as older versions of `etude-export` wrote it.
#pragma once

#include <algorithm>
#include <string>

#include "etude/exported/detail/operators.hpp"
#include "etude/exported/detail/schema.hpp"

namespace etude::detail::pt2 {

/// If the output at `loss` is a cross-entropy that is averaged over its labels, appends an output with the number of
/// labels that are not ignored. Gives whether it has.
inline bool append_label_count(json& program, std::size_t loss) {
  json& module = program.at("graph_module");
  json& graph = module.at("graph");
  const json::array_t& nodes = array_in(graph.at("nodes"));
  const json outputs = json::array({graph.at("outputs").at(loss)});
  const auto node = std::ranges::find_if(nodes, [&](const json& each) { return each.at("outputs") == outputs; });
  if (node == nodes.end() || !is_one_of(string_in(node->at("target")),
                                        {"torch.ops.aten.cross_entropy_loss.default",
                                         "torch.ops.aten.nll_loss_nd.default", "torch.ops.aten.nll_loss.default"})) {
    return false;
  }
  const json mean{{"as_int", 1}};
  json arguments{{"reduction", mean}, {"ignore_index", {{"as_int", -100}}}, {"weight", {{"as_none", true}}}};
  for (const json& input : array_in(node->at("inputs"))) {
    arguments[string_in(input.at("name"))] = input.at("arg");
  }
  const json& labels = arguments.at("target");
  const json& meta = graph.at("tensor_values").at(string_in(labels.at("as_tensor").at("name")));
  if (arguments.at("reduction") != mean || at::isFloatingType(dtype_in(meta.at("dtype")))) {
    return false;
  }
  const auto append = [&](const std::string& name, const json::object_t& inputs) {
    json result{{"as_tensor", {{"name", concat("label_count.", nodes.size())}}}};
    json made{{"target", "torch.ops.aten." + name}, {"outputs", json::array({result})}, {"metadata", json::object()}};
    for (const auto& [key, value] : inputs) {
      made["inputs"].push_back({{"name", key}, {"arg", value}});
    }
    graph.at("nodes").push_back(std::move(made));
    return result;
  };
  json counts = append("ne.Scalar", {{"self", labels}, {"other", arguments.at("ignore_index")}});
  if (const json& class_weights = arguments.at("weight"); !class_weights.contains("as_none")) {
    const json classes = append("mul.Tensor", {{"self", labels}, {"other", counts}});
    const json weights = append("take.default", {{"self", class_weights}, {"index", classes}});
    counts = append("mul.Tensor", {{"self", weights}, {"other", counts}});
  }
  const json count = append("sum.default", {{"self", counts}});
  graph.at("outputs").push_back(count);
  module.at("signature").at("output_specs").push_back({{"user_output", {{"arg", count}}}});
  return true;
}

}  // namespace etude::detail::pt2
