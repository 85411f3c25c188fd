// Resolves a graph's JSON once, so that running it looks nothing up.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "etude/core/detail/shared_erased.hpp"
#include "etude/exported/detail/control_flow.hpp"
#include "etude/exported/detail/module_tree.hpp"
#include "etude/exported/detail/operand_reader.hpp"
#include "etude/exported/detail/size_operators.hpp"

namespace etude::detail::pt2 {

/// The settings for reading one program's graphs, and the findings of that reading.
struct GraphContext {
  std::vector<std::string> custom_operators{};
  bool allow_size_one = false;
  std::string exported_on = "cpu";
  /// The class of the model itself, with its Python module.
  std::string root_type{};
  /// The class of each submodule that is called.
  std::map<std::string, std::string> module_types{};
  /// The first operator that would work differently in evaluation mode, if there is one.
  std::string trains_at{};
};

class GraphReader {
 public:
  /// `buffers` names the graph's inputs that are buffers.
  static Graph read(const json& source, GraphContext& context, const std::set<std::string>& buffers = {}) {
    GraphReader reader(context);
    Graph graph;
    for (const json& input : array_in(source.at("inputs"))) {
      const std::string* name = OperandReader::name_in(input);
      graph.inputs.push_back(reader.operands_.define(name));
      if (name != nullptr && buffers.contains(*name)) {
        reader.buffers_.insert(graph.inputs.back());
      }
    }
    for (const json& node : array_in(source.at("nodes"))) {
      // That would pin the export's dtype and device.
      if (string_in(node.at("target")) != "torch.ops.aten._assert_tensor_metadata.default") {
        graph.nodes.push_back(reader.node(node));
      }
    }
    for (const json& output : array_in(source.at("outputs"))) {
      graph.outputs.push_back(reader.operands_.operand(output));
    }
    graph.slots = reader.operands_.slots();
    graph.find_last_uses();
    return graph;
  }

 private:
  explicit GraphReader(GraphContext& context) : context_(context), operands_(context.exported_on) {}

  Node node(const json& source) {
    Node node{.target = string_in(source.at("target")), .calls = calls_in(source.at("metadata"))};
    const json::array_t& inputs = array_in(source.at("inputs"));
    const json::array_t& outputs = array_in(source.at("outputs"));
    if (node.target.starts_with("torch.ops.higher_order.")) {
      read_control_flow(node, inputs);
    } else if (!node.target.starts_with("torch.ops.")) {
      read_size_operator(node, inputs);
    } else if (const bool updates_buffer = read_operator(node, inputs);
               const std::string* name =
                   updates_buffer && outputs.size() == 1 ? OperandReader::name_in(outputs[0]) : nullptr) {
      operands_.alias(*name, node.operands.front().slot);  // so that a segment never hands a buffer on as its result
      return node;
    }
    for (const json& output : outputs) {
      node.results.push_back(operands_.result(output));
    }
    return node;
  }

  /// Each entry is `key,path,class`. Modules that the export has made up, and slices of a ModuleList, are left out.
  std::vector<ModuleCall> calls_in(const json& metadata) {
    std::vector<ModuleCall> calls;
    if (!metadata.contains("nn_module_stack")) {
      return calls;
    }
    for (const std::string& entry : split(string_in(metadata.at("nn_module_stack")), ';')) {
      const std::vector<std::string> parts = split(entry, ',');
      if (parts.size() == 3 && !parts[1].empty() && !parts[1].starts_with("_empty_nn_module_stack") &&
          parts[1].find_first_of("([") == std::string::npos) {
        calls.push_back({.key = parts[0], .path = parts[1]});
        context_.module_types.emplace(parts[1], parts[2]);
      } else if (parts.size() == 3 && parts[1].empty() && context_.root_type.empty()) {
        context_.root_type = parts[2];
      }
    }
    expect(std::ssize(calls) <= 2 * ModuleTree::kMaxDepth, "its modules call each other too deeply");
    return calls;
  }

  void read_size_operator(Node& node, const json::array_t& inputs) const {
    node.kernel = size_kernel(node.target, inputs.size());
    if (!node.kernel) {
      refuse_operator(node.target);
    }
    for (const json& input : inputs) {
      node.operands.push_back(operands_.operand(input.at("arg")));
    }
  }

  void read_control_flow(Node& node, const json::array_t& inputs) {
    const bool known = node.target.ends_with(".cond") || node.target.find(".wrap_with_") != std::string::npos;
    if (!known) {
      refuse_operator(node.target);  // by its own name, and not by an argument's name
    }
    AutocastScope scope{.exported_on = context_.exported_on};
    for (const json& input : inputs) {
      const Union given(input.at("arg"));
      if (given.kind == "as_graph") {
        node.graphs.push_back(make_shared_erased<Graph>(read(given.value.at("graph"), context_)));
        scope.was_float = float_inputs_of(given.value.at("graph"));
        node.is_random_branch = given.value.value("name", "").starts_with("random_way_");  // as etude-export names it
      } else if (const Operand operand = operands_.operand(input.at("arg")); operand.kind == Operand::Kind::list) {
        node.operands.insert(node.operands.end(), operand.items.begin(), operand.items.end());
      } else if (operand.constant.isList()) {
        for (const c10::IValue& item : operand.constant.toListRef()) {
          node.operands.push_back({.constant = item});
        }
      } else {
        node.operands.push_back(operand);
      }
    }
    node.kernel = control_flow_kernel(node, std::move(scope));
  }

  static std::vector<bool> float_inputs_of(const json& graph) {
    std::vector<bool> floats;
    for (const json& input : array_in(graph.at("inputs"))) {
      floats.push_back(input.contains("as_tensor") &&
                       dtype_in(graph.at("tensor_values").at(*OperandReader::name_in(input)).at("dtype")) ==
                           at::kFloat);
    }
    return floats;
  }

  /// Gives whether the operator's result is a buffer that it has written to.
  bool read_operator(Node& node, const json::array_t& inputs) {
    const Operator found = find_operator(node.target, context_.custom_operators);
    node.kernel = found.kernel;
    node.schema = make_shared_erased<c10::FunctionSchema>(found.schema);
    std::map<std::string, const json*> given;
    for (const json& input : inputs) {
      given[string_in(input.at("name"))] = &input.at("arg");
    }
    for (const c10::Argument& formal : found.schema.arguments()) {
      if (const auto entry = given.extract(formal.name())) {
        node.operands.push_back(operands_.operand(*entry.mapped(), formal.type()));
      } else if (formal.default_value()) {
        node.operands.push_back({.constant = *formal.default_value()});
      } else {
        refuse_damaged(concat(node.place(), " lacks its argument '", formal.name(), "'"));
      }
    }
    if (!given.empty()) {
      throw Refusal(concat("it gives ", node.target, " the argument '", given.begin()->first,
                           "', which that lacks here: ",
                           "export with the version of PyTorch that this program is built with, " TORCH_VERSION));
    }
    if (context_.trains_at.empty() && is_in_training_mode(node, found)) {
      context_.trains_at = node.place();
    }
    const std::vector<c10::Argument>& returns = found.schema.returns();
    return returns.size() == 1 && returns[0].alias_info() != nullptr && returns[0].alias_info()->isWrite() &&
           found.schema.name().ends_with('_') && !node.operands.empty() &&
           node.operands[0].kind == Operand::Kind::slot && buffers_.contains(node.operands[0].slot);
  }

  /// Whether the node draws random numbers, or updates running statistics. An argument that turns either off has the
  /// last word.
  static bool is_in_training_mode(const Node& node, const Operator& found) {
    bool trains = found.random;
    for (std::size_t i = 0; i < node.operands.size(); ++i) {
      const std::string& name = found.schema.arguments()[i].name();
      const c10::IValue& value = node.operands[i].constant;
      const bool fixed = node.operands[i].kind == Operand::Kind::constant;
      const bool zero = value.isDouble() && value.toDouble() == 0;
      const bool is_mode = is_one_of(name, {"train", "training", "use_input_stats"}) && value.isBool();
      if ((is_one_of(name, {"p", "dropout", "dropout_p"}) && zero) || (name == "running_mean" && fixed) ||
          (is_mode && !value.toBool())) {
        return false;
      }
      trains = trains || is_mode || name == "dropout_p";
    }
    return trains;
  }

  GraphContext& context_;
  OperandReader operands_;
  std::set<Slot> buffers_;
};

}  // namespace etude::detail::pt2
