// One of a file's graphs, with its signature: which of its inputs are weights, and which outputs are the user's.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/exported/detail/archive.hpp"
#include "etude/exported/detail/graph_reader.hpp"
#include "etude/exported/detail/guard.hpp"
#include "etude/exported/detail/input_checker.hpp"
#include "etude/exported/detail/input_paths.hpp"
#include "etude/exported/detail/limits.hpp"
#include "etude/exported/detail/module_tree.hpp"

namespace etude::detail::pt2 {

/// It holds none of a module's tensors, so a module's copies share it. Any thread may call it.
class Program {
 public:
  /// Reads the graph of this name, and adds its parameters and buffers to the tree. `arguments` gets the graph's
  /// inputs, without the user's.
  Program(Archive& archive, const std::string& name, const json& source, ModuleTree& tree, GraphContext& context,
          std::int64_t min_batch, Values& arguments)
      : checker_(source.at("range_constraints"), min_batch, context.allow_size_one),
        decomposed_(source.at("verifiers") != json::array({"TRAINING"})) {
    const json& module = source.at("graph_module");
    const json& graph = module.at("graph");
    const Indexes indexes{archive.parse(concat(kWeights, name, "_weights_config.json")).at("config"),
                          archive.parse(concat(kConstants, name, "_constants_config.json")).at("config")};
    context.exported_on = device_type_ = device_type_in(graph);
    for (const json& spec : array_in(module.at("signature").at("input_specs"))) {
      arguments.push_back(read_input(Union(spec), graph, archive, indexes, tree));
    }
    read_guards(source);
    for (const auto& [key, entry] : object_in(indexes.weights)) {  // any that this graph does not take
      tree.add(key, archive.tensor(kWeights, key, entry), kind_of(entry));
    }
    graph_ = GraphReader::read(graph, context, buffers_);
    for (const json& spec : array_in(module.at("signature").at("output_specs"))) {
      read_output(Union(spec));
    }
    expect(arguments.size() == graph_.inputs.size() && updates_.size() == graph_.outputs.size(),
           "a graph does not match its signature");
    for (const auto& [key, place] : places_) {
      if (key.starts_with("parameter ")) {
        tree.note_read(arguments[place].toTensor());
      }
    }
    LimitFitter::fit(graph_, holds_limit_);
  }

  const Graph& graph() const { return graph_; }

  /// The user's inputs as the graph takes them. Throws InputError for inputs that the export does not allow.
  Values checked(const std::vector<at::Tensor>& inputs, at::Device device) const {
    if (decomposed_ && at::GradMode::is_enabled()) {
      throw InputError(
          "the exported model has been through run_decompositions, which drops no_grad and detach, so its gradients "
          "may be wrong: save what torch.export.export gives, or run this file only under NoGradGuard");
    }
    checker_.check(inputs);
    for (const Guard& guard : guards_) {
      guard.check(inputs);
    }
    Values given(inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      given[i] = inputs_[i].second ? c10::IValue(inputs[i].item()) : inputs[i].to(device);
    }
    return given;
  }

  /// Runs a graph that was made from this program's, and gives the user's outputs.
  Values run(const Graph& graph, Values arguments, const Values& inputs, const RunContext& context) const {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      arguments[inputs_[i].first] = inputs[i];
    }
    const Values results = graph.run(arguments, context);
    Values outputs;
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (updates_[i]) {
        const at::NoGradGuard no_grad;
        arguments[*updates_[i]].toTensor().copy_(results[i].toTensor());
      } else {
        outputs.push_back(results[i]);
      }
    }
    return outputs;
  }

  /// The places of the tensors that are neither the user's nor the module's, and of those that follow the run's device.
  const std::vector<std::size_t>& constants() const { return all_constants_; }
  const std::vector<std::size_t>& moving_constants() const { return constants_; }

  /// For each of the user's inputs, whether the graph may write to it.
  const std::vector<bool>& written_inputs() const { return writes().inputs; }
  /// For each of the graph's inputs, whether a run may change it.
  const std::vector<bool>& written_arguments() const { return writes().arguments; }

  /// The place of each input by its kind and name, as in "parameter encoder.weight".
  const std::map<std::string, std::size_t>& places() const { return places_; }

  const InputChecker& inputs() const { return checker_; }

 private:
  static constexpr const char* kWeights = "data/weights/";
  static constexpr const char* kConstants = "data/constants/";

  struct Indexes {
    json weights;
    json constants;
  };

  struct Writes {
    std::vector<bool> inputs;
    std::vector<bool> arguments;
  };

  /// Only a copy and a whole `graphed` need to know, so the graph is searched on first use.
  const Writes& writes() const {
    const std::scoped_lock lock(mutex_);
    if (!writes_) {
      const Aliases aliases(graph_);
      Writes found{.inputs = {}, .arguments = running_statistics(graph_, aliases)};
      for (const auto& [place, is_number] : inputs_) {
        found.inputs.push_back(!is_number && aliases.is_written_from(graph_.inputs[place], 0));
      }
      for (std::size_t place = 0; place < graph_.inputs.size(); ++place) {
        if (aliases.is_written_from(graph_.inputs[place], 0) ||
            std::ranges::count(updates_, std::optional(place)) > 0) {
          found.arguments[place] = true;
        }
      }
      writes_ = std::move(found);
    }
    return *writes_;
  }

  /// A model that was exported on a GPU may also have tensors on the host.
  static std::string device_type_in(const json& graph) {
    for (const auto& entry : object_in(graph.at("tensor_values"))) {
      if (const std::string& type = string_in(entry.second.at("device").at("type")); type != "cpu") {
        return type;
      }
    }
    return "cpu";
  }

  static ModuleTree::Kind kind_of(const json& entry) {
    if (!entry.at("is_param").get<bool>()) {
      return ModuleTree::Kind::buffer;
    }
    return entry.at("tensor_meta").at("requires_grad").get<bool>() ? ModuleTree::Kind::trained
                                                                   : ModuleTree::Kind::frozen;
  }

  /// Gives the input's value, or None for an input of the user's.
  c10::IValue read_input(const Union& spec, const json& graph, Archive& archive, const Indexes& indexes,
                         ModuleTree& tree) {
    const std::size_t place = holds_limit_.size();
    holds_limit_.push_back(false);
    python_arguments_ += is_one_of(spec.kind, {"constant_input", "user_input"}) ? 1 : 0;
    if (spec.kind == "constant_input") {
      return {};  // the graph has its value built in
    }
    if (spec.kind == "user_input") {
      if (const std::string* name = OperandReader::name_in(spec.value.at("arg"))) {
        const bool is_number = !spec.value.at("arg").contains("as_tensor");
        if (is_number) {
          checker_.add_number(*name, graph.at("sym_int_values").value(*name, json()));
        } else {
          checker_.add_tensor(*name, graph.at("tensor_values").at(*name));
        }
        input_of_argument_[python_arguments_ - 1] = inputs_.size();
        inputs_.emplace_back(place, is_number);
        places_["user_input " + *name] = place;
      }
      return {};
    }
    if (!is_one_of(spec.kind, {"parameter", "buffer", "tensor_constant"})) {
      throw Refusal("it has an input of the kind " + spec.kind + ", which etude lacks: keep only tensors in the model");
    }
    const std::string& name = string_in(spec.value.at(spec.kind + "_name"));
    const bool saved = indexes.weights.contains(name) && spec.kind != "tensor_constant";
    const json& entry = (saved ? indexes.weights : indexes.constants).at(name);
    const at::Tensor tensor = archive.tensor(saved ? kWeights : kConstants, name, entry);
    if (spec.kind == "tensor_constant") {
      all_constants_.push_back(place);
      holds_limit_.back() = LimitFitter::holds_limit(tensor);
      if (string_in(entry.at("tensor_meta").at("device").at("type")) == device_type_) {
        constants_.push_back(place);
      }
      return tensor;
    }
    const bool persistent = spec.value.value("persistent", true);
    places_[spec.kind + " " + name] = place;
    if (spec.kind == "buffer") {
      buffers_.insert(string_in(spec.value.at("arg").at("name")));
    }
    return tree.add(name, tensor, persistent ? kind_of(entry) : ModuleTree::Kind::non_persistent);
  }

  void read_guards(const json& source) {
    const json guards = source.value("guards_code", json::array());
    if (guards.empty()) {
      return;
    }
    const InputPaths paths(source.at("graph_module"));
    GuardInputs inputs;
    for (const auto& [path, argument] : paths.places()) {
      if (input_of_argument_.contains(argument)) {
        inputs[path] = input_of_argument_.at(argument);
      }
    }
    for (const json& text : array_in(guards)) {
      guards_.emplace_back(string_in(text), inputs);
    }
  }

  /// After `run_decompositions`, a graph returns the new values of its buffers, and does not write to them.
  void read_output(const Union& spec) {
    std::optional<std::size_t>& update = updates_.emplace_back();
    if (is_one_of(spec.kind, {"buffer_mutation", "parameter_mutation", "user_input_mutation"})) {
      const std::string kind = spec.kind.substr(0, spec.kind.rfind('_'));
      const auto found = places_.find(kind + " " + string_in(spec.value.at(kind + "_name")));
      expect(found != places_.end(), "an output updates a tensor that is not there");
      update = found->second;
    } else if (!is_one_of(spec.kind, {"user_output", "loss_output"})) {
      throw Refusal("it has an output of the kind " + spec.kind + ", which etude lacks: export only the forward pass");
    }
  }

  InputChecker checker_;
  std::vector<Guard> guards_;
  /// Python's flattened arguments, of which those that were no tensors at the export are no inputs here.
  std::size_t python_arguments_ = 0;
  std::map<std::size_t, std::size_t> input_of_argument_;
  bool decomposed_;
  std::string device_type_;
  Graph graph_;
  // The places are among the graph's inputs.
  std::vector<std::pair<std::size_t, bool>> inputs_;  // and whether it is a number
  std::vector<std::size_t> constants_;                // the constants that follow the run's device
  std::vector<bool> holds_limit_;                     // for each input of the graph
  std::vector<std::optional<std::size_t>> updates_;   // for each output
  std::map<std::string, std::size_t> places_;
  std::set<std::string> buffers_;
  std::vector<std::size_t> all_constants_;
  mutable std::mutex mutex_;
  mutable std::optional<Writes> writes_;
};

}  // namespace etude::detail::pt2
