// All that a `.pt2` file holds, ready to run.
#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "etude/core/detail/batch_info.hpp"
#include "etude/exported/detail/label_count.hpp"
#include "etude/exported/detail/whole_graph.hpp"
#include "etude/exported/exported_module.hpp"

namespace etude::detail {

class ExportedFile {
 public:
  /// The version of `extra/etude.json`.
  static constexpr std::int64_t kVersion = 1;

  /// Registers the file's modules and tensors with `root`.
  ExportedFile(const std::filesystem::path& path, const ExportedOptions& options, torch::nn::Module& root)
      : path_(path.string()) {
    const c10::InferenceMode trainable(false);
    try {
      try {
        read(options, root);
      } catch (const nlohmann::json::exception& error) {
        pt2::refuse_damaged(error.what());
      }
    } catch (const pt2::Refusal& refusal) {
      throw InputError(concat("cannot load ", path_, ": ", refusal.what()));
    }
  }

  const nlohmann::json& metadata() const { return metadata_; }
  const std::map<std::string, std::string>& files() const { return files_; }
  const std::string& python_class() const { return python_class_; }
  bool has_graph(const std::string& name) const { return programs_.contains(name); }
  const pt2::Program& program(const std::string& name) const { return programs_.at(name); }

  SizeRange input_range(std::size_t input, std::size_t dim, const std::vector<std::string>& graphs) const {
    SizeRange range;
    for (const std::string& name : graphs) {
      if (has_graph(name)) {
        programs_.at(name).inputs().narrow(range, input, dim);
      }
    }
    return range;
  }
  bool has_terms() const { return !terms_.empty(); }

  /// The name of the graph for a module in this mode. The mode is a constant in each.
  std::string graph_for(bool training) const {
    if (!has_graph("eval") && trains_at_.empty()) {
      return "model";
    }
    for (const auto& [name, module] : tree_.modules()) {
      if (module->is_training() != training) {
        throw InputError(concat("'", name, "' is in another mode than the rest of the model from ", path_,
                                ", whose modes were fixed at the export: leave its mode alone here, and name it in "
                                "keep_in_eval at the export"));
      }
    }
    if (!training && !has_graph("eval")) {
      throw InputError(concat(path_, " has no graph for evaluation, and its ", trains_at_,
                              " is in training mode: export ",
                              "the model with etude-export, which writes both graphs, or do without validation"));
    }
    return training ? "model" : "eval";
  }

  std::vector<at::Tensor> run(const std::string& name, const std::vector<at::Tensor>& inputs) {
    std::vector<at::Tensor> outputs = all_outputs(name, inputs, run_caller_);
    if (counts_labels_.contains(name)) {
      outputs.pop_back();
    }
    return outputs;
  }

  /// Runs a graph, and picks the loss, its terms, the weight and the stats out of its outputs.
  StepOutput step(const std::string& graph, const std::vector<at::Tensor>& inputs) {
    // A replay runs every term's backward, and that of a mean over nothing is not finite even with a seed of 0.
    const ScopedValue eager(SegmentHost::current, step_caller_ && has_empty_term() ? nullptr : SegmentHost::current);
    const std::vector<at::Tensor> outputs = all_outputs(graph, inputs, step_caller_);
    if (!loss_) {
      throw InputError(concat(path_,
                              " does not say which output is the loss: export the model with etude-export, or make ",
                              "the StepOutput from what forward gives"));
    }
    StepOutput output{.loss = outputs.at(*loss_)};
    if (weight_) {
      output.weight = outputs.at(*weight_).detach();
    } else if (terms_.size() == 1) {
      output.weight = outputs.at(terms_.front().weight).detach();
    } else if (counts_labels_.contains(graph)) {
      output.weight = outputs.back().detach();
    } else if (!inputs.empty() && inputs.front().dim() > 0) {
      output.weight = inputs.front().size(0);
    }
    for (const auto& [name, place] : stats_) {
      output.stats[name] = outputs.at(place).defined() ? outputs.at(place).detach() : at::Tensor();
    }
    for (const Term& term : terms_) {
      output.terms[term.name] = {.loss = outputs.at(term.loss), .scale = term.scale, .weight = outputs.at(term.weight)};
    }
    if (has_terms()) {
      output.sum_of_terms.emplace(output.loss);
    }
    return output;
  }

  /// Runs the part of a graph that gives the weight of each term, and then the whole loss's weight, if there is one.
  TermWeights term_weights(bool training, const std::vector<at::Tensor>& inputs) {
    if (!has_terms()) {
      return {};
    }
    std::vector<at::Tensor> results;
    try {
      const at::NoGradGuard no_grad;
      results = programs_.at(training ? kTrainingWeights : kEvaluationWeights).run(inputs, at::kCPU);
    } catch (const InputError&) {
      return {};  // a step may make other inputs of the batch, and if it does not, `step` names the fault
    }
    if (results.size() != terms_.size() + (weight_ ? 1 : 0)) {
      throw InputError(path_ + " is damaged, since it does not give a weight for each term: export the model again");
    }
    TermWeights weights;
    for (std::size_t i = 0; i < terms_.size(); ++i) {
      weights[terms_[i].name] = results[i].item<double>();
    }
    if (weight_ || terms_.size() == 1) {
      weights[kWholeLoss] = results.back().item<double>();
    } else {
      weights[kWholeLoss] = inputs.empty() || inputs[0].dim() == 0 ? 1 : static_cast<double>(inputs[0].size(0));
    }
    return weights;
  }

  std::map<std::string, std::int64_t> fused_operators() {
    std::map<std::string, std::int64_t> counts;
    pt2::count_fused(programs_.at("model").fused(tree_.device().value_or(at::kCPU)), counts);
    return counts;
  }

  bool reads_values() const { return pt2::reads_values(programs_.at("model").graph()); }

  /// Puts the submodules of these names under the wrapper, and no others. The root's name is empty.
  template <class Lazy = void>
  void wrap(torch::nn::Module& root, Wrapper wrapper, const std::vector<std::string>& patterns) {
    std::map<std::string, Wrapper> chosen = chosen_;
    std::erase_if(chosen, [&](const auto& entry) { return entry.second == wrapper; });
    const std::vector<std::string> others = names_of(chosen);
    for (const std::string& pattern : patterns) {
      const bool is_whole = pattern.empty() && wrapper == Wrapper::graphed;
      for (const std::string& name : is_whole ? std::vector{pattern} : called_modules(pattern)) {
        for (const std::string& other : others) {
          if (name.empty() || other.empty() || name_matches(name, other) || name_matches(other, name)) {
            throw InputError(concat(quoted(name), " and ", quoted(other),
                                    " overlap, and graphed and recompute cannot be inside ",
                                    "each other: name each submodule for one of them"));
          }
        }
        chosen[name] = wrapper;
      }
    }
    chosen_ = chosen;
    run_caller_ = step_caller_ = nullptr;
    if (chosen.contains("")) {
      run_caller_ = pt2::WholeGraph<Lazy>(root, {});
      step_caller_ = pt2::WholeGraph<Lazy>(root, losses());
      chosen.clear();
    }
    for (auto& [name, program] : programs_) {
      program.run_as(pt2::SegmentPlanner<Lazy>(tree_.modules(), chosen).rewrite(program.graph()));
    }
  }

 private:
  static constexpr const char* kTrainingWeights = "model_term_weights";
  static constexpr const char* kEvaluationWeights = "eval_term_weights";

  struct Term {
    std::string name{};
    std::size_t loss = 0;  // these two are places among the outputs
    std::size_t weight = 0;
    double scale = 1;
  };

  static std::string quoted(const std::string& name) { return name.empty() ? "the whole model" : "'" + name + "'"; }

  static bool has_empty_term() {
    const BatchInfo* batch = BatchInfo::in_forward;
    return batch != nullptr && std::ranges::count(batch->term_weights, 0.0, &TermWeights::value_type::second) > 0;
  }

  /// The places of the outputs whose gradients `step` keeps.
  std::vector<std::size_t> losses() const {
    std::vector<std::size_t> places{loss_.value_or(0)};
    std::ranges::transform(terms_, std::back_inserter(places), &Term::loss);
    return places;
  }

  std::vector<at::Tensor> all_outputs(const std::string& name, const std::vector<at::Tensor>& inputs,
                                      const pt2::Program::Caller& caller) {
    if (!has_graph(name)) {
      throw InputError(concat(path_, " has no graph '", name, "': ", suggest(name, names_of(programs_))));
    }
    const at::Device given = inputs.empty() || !inputs.front().defined() ? at::kCPU : inputs.front().device();
    return programs_.at(name).run(inputs, tree_.device().value_or(given), caller);
  }

  void read(const ExportedOptions& options, torch::nn::Module& root) {
    pt2::Archive archive(path_);
    if (archive.has("extra/etude.json")) {
      read_metadata(archive.parse("extra/etude.json"));
    }
    for (const std::string& name : archive.names_in("extra/files/")) {
      if (("/" + name + "/").find("/../") != std::string::npos || name.starts_with('/')) {
        pt2::refuse_damaged("the name '" + name + "' leads out of its folder");
      }
      files_[name] = archive.text("extra/files/" + name);
    }
    pt2::GraphContext context{.custom_operators = options.custom_operators, .allow_size_one = options.allow_size_one};
    read_program("model", archive, context);
    trains_at_ = context.trains_at;
    python_class_ = context.root_type.substr(context.root_type.rfind('.') + 1);
    std::erase_if(python_class_, [](char letter) { return static_cast<unsigned char>(letter) < ' '; });
    for (const std::string& name : archive.names_in("models/")) {
      if (name.ends_with(".json") && name != "model.json") {
        read_program(name.substr(0, name.rfind('.')), archive, context);
      }
    }
    pt2::expect(!has_terms() || (has_graph(kTrainingWeights) && has_graph(kEvaluationWeights)),
                "the graphs for the weights of its loss terms are missing");
    tree_.build(root, context.module_types);
    called_ = names_of(context.module_types);
  }

  void read_metadata(nlohmann::json metadata) {
    metadata_ = std::move(metadata);
    if (const std::int64_t version = pt2::integer_in(metadata_.at("version")); version != kVersion) {
      throw pt2::Refusal(concat("it has the version ", version, " of etude-export's format, and this etude reads ",
                                kVersion, ": upgrade etude"));
    }
    const auto place_of = [&outputs = pt2::array_in(metadata_.at("outputs"))](const nlohmann::json& name) {
      const auto found = std::ranges::find(outputs, name);
      pt2::expect(found != outputs.end(), "the loss, the weight or a stat is none of the outputs");
      return static_cast<std::size_t>(found - outputs.begin());
    };
    if (!metadata_.at("loss").is_null()) {
      loss_ = place_of(metadata_.at("loss"));
    }
    if (!metadata_.at("weight").is_null()) {
      weight_ = place_of(metadata_.at("weight"));
    }
    for (const nlohmann::json& name : pt2::array_in(metadata_.at("stats"))) {
      stats_[pt2::string_in(name)] = place_of(name);
    }
    const nlohmann::json terms = metadata_.value("terms", nlohmann::json::array());
    for (const nlohmann::json& term : pt2::array_in(terms)) {
      terms_.push_back({.name = pt2::string_in(term.at("name")),
                        .loss = place_of(term.at("name")),
                        .weight = place_of(term.at("weight")),
                        .scale = term.at("scale").get<double>()});
    }
    min_batch_ = pt2::integer_in(metadata_.at("min_batch")) > 1 ? 2 : 1;
    min_eval_batch_ = pt2::integer_in(metadata_.at("min_eval_batch")) > 1 ? 2 : 1;
  }

  void read_program(const std::string& name, pt2::Archive& archive, pt2::GraphContext& context) {
    nlohmann::json source = archive.parse("models/" + name + ".json");
    pt2::require_known_version(source);
    if (loss_ && !weight_ && !has_terms() && pt2::is_one_of(name, {"model", "eval"}) &&
        pt2::append_label_count(source, *loss_)) {
      counts_labels_.insert(name);
    }
    std::int64_t min_batch = name == "model" ? min_batch_ : min_eval_batch_;
    if (has_terms() && (name == kTrainingWeights || name == kEvaluationWeights)) {
      min_batch = 1;  // a program may repeat a lone row for `step`, and still has to weigh that row
    }
    programs_.try_emplace(name, archive, name, source, tree_, context, min_batch);
  }

  std::vector<std::string> called_modules(const std::string& pattern) const {
    std::vector<std::string> names;
    std::ranges::copy_if(called_, std::back_inserter(names), [&](const std::string& name) {
      return name_matches(pattern, name) && std::ranges::count(pattern, '.') == std::ranges::count(name, '.');
    });
    if (names.empty()) {
      throw InputError(concat(
          "the model from ", path_, " calls no submodule '", pattern, "': ",
          tree_.modules().contains(pattern) ? "name its parts, as in '" + pattern + ".*'" : suggest(pattern, called_)));
    }
    return names;
  }

  std::string path_;
  nlohmann::json metadata_;
  std::map<std::string, std::string> files_;
  std::optional<std::size_t> loss_;  // these three are places among the outputs
  std::optional<std::size_t> weight_;
  std::map<std::string, std::size_t> stats_;
  std::vector<Term> terms_;
  std::set<std::string> counts_labels_;  // the graphs to which the loader has added the weight, as the last output
  std::string python_class_;
  std::int64_t min_batch_ = 0;
  std::int64_t min_eval_batch_ = 0;
  pt2::ModuleTree tree_;
  std::map<std::string, pt2::Program> programs_;
  std::string trains_at_;
  std::vector<std::string> called_;
  std::map<std::string, Wrapper> chosen_;
  pt2::Program::Caller run_caller_;  // these two are empty unless the whole model is graphed
  pt2::Program::Caller step_caller_;
};

}  // namespace etude::detail
