// All that a `.pt2` file holds, ready to run with one module's tensors.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "etude/core/detail/batch_info.hpp"
#include "etude/exported/detail/label_count.hpp"
#include "etude/exported/detail/model_record.hpp"
#include "etude/exported/detail/whole_graph.hpp"
#include "etude/exported/exported_options.hpp"
#include "etude/exported/size_range.hpp"

namespace etude::detail {

/// Several threads may run its graphs, and copy it, at once.
class ExportedFile {
 public:
  /// Registers the file's modules and tensors with `root`.
  ExportedFile(const InputFile& file, const ExportedOptions& options, torch::nn::Module& root) : path_(file.name()) {
    const c10::InferenceMode trainable(false);
    try {
      try {
        read(file, options, root);
      } catch (const nlohmann::json::exception& error) {
        pt2::refuse_damaged(error.what());
      }
    } catch (const pt2::Refusal& refusal) {
      throw InputError(concat("cannot load ", path_, ": ", refusal.what()));
    }
  }

  /// Registers a copy of the source's modules and tensors with `root`.
  ExportedFile(ExportedFile& source, const torch::nn::Module& source_root, const CopyOptions& options,
               torch::nn::Module& root)
      : path_(source.path_),
        record_(source.record_),
        chosen_(source.chosen_),
        install_wrappers_(source.install_wrappers_) {
    if (!source.tree_.is_all_of(source_root)) {
      throw Error("the model from " + path_ +
                  " has been given other tensors or submodules, which cannot be copied with it: register those with a "
                  "module that holds the model");
    }
    const c10::InferenceMode trainable(false);
    std::set<const c10::StorageImpl*> written;
    for (const auto& entry : source.programs_) {
      entry.second.list_written(written);
    }
    pt2::TensorCopier copier(options.device);
    if (options.shares) {
      source.shared_.share(source.tree_.frozen(written), copier, shared_);
    }
    tree_ = source.tree_.copy(copier);
    for (const auto& [name, program] : source.programs_) {
      programs_.try_emplace(name, program, copier, written);
    }
    tree_.build(root, record_->module_types);
    root.train(source_root.is_training());
    for (const auto& [name, module] : tree_.modules()) {  // a parent comes before its children
      module->train(source.tree_.modules().at(name)->is_training());
    }
    if (install_wrappers_ != nullptr) {
      (this->*install_wrappers_)(root);
    }
  }

  const nlohmann::json& metadata() const { return record_->metadata; }
  const std::map<std::string, std::string>& files() const { return record_->files; }
  const std::string& name() const { return path_; }
  const std::string& python_class() const { return record_->python_class; }
  bool has_graph(const std::string& name) const { return programs_.contains(name); }
  const pt2::BoundProgram& program(const std::string& name) const { return programs_.at(name); }

  SizeRange input_range(std::size_t input, std::size_t dim, const std::vector<std::string>& graphs) const {
    SizeRange range;
    for (const std::string& name : graphs) {
      if (has_graph(name)) {
        programs_.at(name).program().inputs().narrow(range, input, dim);
      }
    }
    return range;
  }
  bool has_terms() const { return !record_->terms.empty(); }

  /// The name of the graph for a module in this mode. The mode is a constant in each.
  std::string graph_for(bool training) const {
    if (!has_graph("eval") && record_->trains_at.empty()) {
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
      throw InputError(concat(path_, " has no graph for evaluation, and its ", record_->trains_at,
                              " is in training mode: export ",
                              "the model with etude-export, which writes both graphs, or do without validation"));
    }
    return training ? "model" : "eval";
  }

  std::vector<at::Tensor> run(const std::string& name, const std::vector<at::Tensor>& inputs) {
    std::vector<at::Tensor> outputs = all_outputs(name, inputs, run_caller_);
    if (record_->counts_labels.contains(name)) {
      outputs.pop_back();
    }
    return outputs;
  }

  /// Runs a graph, and picks the loss, its terms, the weight and the stats out of its outputs.
  StepOutput step(const std::string& graph, const std::vector<at::Tensor>& inputs) {
    // A replay runs every term's backward, and that of a mean over nothing is not finite even with a seed of 0.
    const ScopedValue eager(SegmentHost::current, step_caller_ && has_empty_term() ? nullptr : SegmentHost::current);
    const std::vector<at::Tensor> outputs = all_outputs(graph, inputs, step_caller_);
    if (!record_->loss) {
      throw InputError(concat(path_,
                              " does not say which output is the loss: export the model with etude-export, or make ",
                              "the StepOutput from what forward gives"));
    }
    StepOutput output{.loss = outputs.at(*record_->loss)};
    if (record_->weight) {
      output.weight = outputs.at(*record_->weight).detach();
    } else if (record_->terms.size() == 1) {
      output.weight = outputs.at(record_->terms.front().weight).detach();
    } else if (record_->counts_labels.contains(graph)) {
      output.weight = outputs.back().detach();
    } else if (!inputs.empty() && inputs.front().dim() > 0) {
      output.weight = inputs.front().size(0);
    }
    for (const auto& [name, place] : record_->stats) {
      output.stats[name] = outputs.at(place).defined() ? outputs.at(place).detach() : at::Tensor();
    }
    for (const Term& term : record_->terms) {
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
      const pt2::SharedWeights::Reading shared(shared_);
      results =
          programs_.at(training ? kTrainingWeights : kEvaluationWeights).run(inputs, tree_.context(at::kCPU), &shared);
    } catch (const InputError&) {
      return {};  // a step may make other inputs of the batch, and if it does not, `step` names the fault
    }
    if (results.size() != record_->terms.size() + (record_->weight ? 1 : 0)) {
      throw InputError(path_ + " is damaged, since it does not give a weight for each term: export the model again");
    }
    TermWeights weights;
    for (std::size_t i = 0; i < record_->terms.size(); ++i) {
      weights[record_->terms[i].name] = results[i].item<double>();
    }
    if (record_->weight || record_->terms.size() == 1) {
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
  bool skips_layers() const { return pt2::has_random_branches(programs_.at("model").graph()); }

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
    install_wrappers_ = chosen.empty() ? nullptr : &ExportedFile::install_wrappers<Lazy>;
    install_wrappers<Lazy>(root);
  }

 private:
  static constexpr const char* kTrainingWeights = "model_term_weights";
  static constexpr const char* kEvaluationWeights = "eval_term_weights";

  using Term = pt2::ModelRecord::Term;

  template <class Lazy>
  void install_wrappers(torch::nn::Module& root) {
    std::map<std::string, Wrapper> chosen = chosen_;
    run_caller_ = step_caller_ = nullptr;
    if (chosen.contains("") && !skips_layers()) {
      run_caller_ = pt2::WholeGraph<Lazy>(root, {});
      step_caller_ = pt2::WholeGraph<Lazy>(root, losses());
      chosen.clear();
    }
    for (auto& [name, bound] : programs_) {
      bound.run_as(pt2::SegmentPlanner<Lazy>(tree_.modules(), chosen).rewrite(bound.graph()));
    }
  }

  static std::string quoted(const std::string& name) { return name.empty() ? "the whole model" : "'" + name + "'"; }

  static bool has_empty_term() {
    const BatchInfo* batch = BatchInfo::in_forward;
    return batch != nullptr && std::ranges::count(batch->term_weights, 0.0, &TermWeights::value_type::second) > 0;
  }

  /// The places of the outputs whose gradients `step` keeps.
  std::vector<std::size_t> losses() const {
    std::vector<std::size_t> places{record_->loss.value_or(0)};
    std::ranges::transform(record_->terms, std::back_inserter(places), &Term::loss);
    return places;
  }

  std::vector<at::Tensor> all_outputs(const std::string& name, const std::vector<at::Tensor>& inputs,
                                      const pt2::BoundProgram::Caller& caller) {
    if (!has_graph(name)) {
      throw InputError(concat(path_, " has no graph '", name, "': ", suggest(name, names_of(programs_))));
    }
    const at::Device given = inputs.empty() || !inputs.front().defined() ? at::kCPU : inputs.front().device();
    // `graphed` knows its weights by their identity. Only a trainer's thread captures, and no other runs that module.
    const bool may_capture = SegmentHost::current != nullptr &&
                             std::ranges::count(chosen_, Wrapper::graphed, &decltype(chosen_)::value_type::second) > 0;
    const pt2::SharedWeights::Reading shared(shared_);
    return programs_.at(name).run(inputs, tree_.context(tree_.device().value_or(given)),
                                  may_capture ? nullptr : &shared, caller);
  }

  void read(const InputFile& file, const ExportedOptions& options, torch::nn::Module& root) {
    pt2::Archive archive(file);
    pt2::ModelRecord record;
    record.read_extras(archive);
    pt2::GraphContext context{.custom_operators = options.custom_operators, .allow_size_one = options.allow_size_one};
    read_program("model", archive, context, record);
    record.trains_at = context.trains_at;
    record.python_class = context.root_type.substr(context.root_type.rfind('.') + 1);
    std::erase_if(record.python_class, [](char letter) { return static_cast<unsigned char>(letter) < ' '; });
    for (const std::string& name : archive.names_in("models/")) {
      if (name.ends_with(".json") && name != "model.json") {
        read_program(name.substr(0, name.rfind('.')), archive, context, record);
      }
    }
    pt2::expect(record.terms.empty() || (has_graph(kTrainingWeights) && has_graph(kEvaluationWeights)),
                "the graphs for the weights of its loss terms are missing");
    tree_.build(root, context.module_types);
    record.module_types = std::move(context.module_types);
    record_ = make_shared_erased<pt2::ModelRecord>(std::move(record));
  }

  void read_program(const std::string& name, pt2::Archive& archive, pt2::GraphContext& context,
                    pt2::ModelRecord& record) {
    nlohmann::json source = archive.parse("models/" + name + ".json");
    pt2::require_known_version(source);
    if (record.loss && !record.weight && record.terms.empty() && pt2::is_one_of(name, {"model", "eval"}) &&
        pt2::append_label_count(source, *record.loss)) {
      record.counts_labels.insert(name);
    }
    std::int64_t min_batch = name == "model" ? record.min_batch : record.min_eval_batch;
    if (!record.terms.empty() && (name == kTrainingWeights || name == kEvaluationWeights)) {
      min_batch = 1;  // a program may repeat a lone row for `step`, and still has to weigh that row
    }
    pt2::Values arguments;
    const auto program = make_shared_erased<pt2::Program>(archive, name, source, tree_, context, min_batch, arguments);
    programs_.try_emplace(name, program, std::move(arguments));
  }

  std::vector<std::string> called_modules(const std::string& pattern) const {
    const std::vector<std::string> called = names_of(record_->module_types);
    std::vector<std::string> names;
    std::ranges::copy_if(called, std::back_inserter(names), [&](const std::string& name) {
      return name_matches(pattern, name) && std::ranges::count(pattern, '.') == std::ranges::count(name, '.');
    });
    if (names.empty()) {
      throw InputError(concat(
          "the model from ", path_, " calls no submodule '", pattern, "': ",
          tree_.modules().contains(pattern) ? "name its parts, as in '" + pattern + ".*'" : suggest(pattern, called)));
    }
    return names;
  }

  std::string path_;
  std::shared_ptr<const pt2::ModelRecord> record_;
  pt2::SharedWeights shared_;
  pt2::ModuleTree tree_;
  std::map<std::string, pt2::BoundProgram> programs_;
  std::map<std::string, Wrapper> chosen_;
  /// Null unless a wrapper is chosen, so that only a program that chooses one compiles the wrappers.
  void (ExportedFile::*install_wrappers_)(torch::nn::Module&) = nullptr;
  pt2::BoundProgram::Caller run_caller_;  // these two are empty unless the whole model is graphed
  pt2::BoundProgram::Caller step_caller_;
};

}  // namespace etude::detail
