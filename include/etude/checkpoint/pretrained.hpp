// Loads weights from Python's files, or from a checkpoint, into a module.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "etude/core/module_view.hpp"
#include "etude/core/report.hpp"

namespace etude {

/// Names in the file that start with `file` are names in the model that start with `model`. Either may be empty.
struct ScopeRule {
  /// The prefix in the file.
  std::string file{};
  /// The prefix in the model.
  std::string model{};
};

/// Which weights to load, and into which modules. Modules and tensors are named as in a ParamGroup.
struct PretrainedOptions {
  /// A `.pt` or safetensors file; or a checkpoint, or a run's folder for the weights that the run hands on.
  std::filesystem::path path{};
  /// Of the rules under which the file has a tensor, the last wins. A `module.` prefix needs no rule.
  std::vector<ScopeRule> scope_map{};
  /// Parts of the model to leave as they are.
  std::vector<std::string> excludes{};
  /// Leave a tensor of another shape as it is, instead of refusing the file.
  bool ignore_init_mismatch = false;
  /// Refuse a file that lacks one of the model's tensors, or has one more.
  bool strict = false;
  /// Load only the file's module `src`, into the model's module `dst`. Empty names the whole.
  std::string src{};
  /// The model's module to load into; empty names the whole.
  std::string dst{};
  /// Parts of the file to pass over.
  std::vector<std::string> file_excludes{};
};

/// What `load_pretrained` did, by the model's names; `unexpected` has the file's.
struct LoadReport {
  /// The file that was read.
  std::string path{};
  /// The tensors that now have the file's values.
  std::vector<std::string> loaded{};
  /// The model's tensors that the file lacks.
  std::vector<std::string> missing{};
  /// The file's tensors that the model lacks.
  std::vector<std::string> unexpected{};
  /// Each as "name is [2, 3] in the file and [4, 3] in the model".
  std::vector<std::string> mismatched{};
  /// The tensors that the options have left unchanged.
  std::vector<std::string> excluded{};

  /// The report in words, for `Run::tell` or a log: a warning if anything did not fit.
  Notice notice() const;
};

namespace detail {
LoadReport load_weights(const NamedTensors& model, const PretrainedOptions& options);
}  // namespace detail

/// Copies a file's weights and buffers into a torch::nn or TorchScript module, converting their types. A file that is
/// refused changes nothing. Call it before `fit`; a resumed run then takes its checkpoint's weights instead. Throws
/// InputError if the file cannot be read or does not fit, or a pattern names nothing.
template <class Module>
LoadReport load_pretrained(const Module& module, const PretrainedOptions& options) {
  return detail::load_weights(ModuleView(module).state_dict(), options);
}

/// Reads FunASR's older form of `init_param`, `path[:src[:dst[:exclude,exclude]]]`. A path that exists is taken whole.
/// Throws InputError for any other form.
PretrainedOptions parse_init_param(const std::string& text);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/checkpoint/detail/pretrained_impl.hpp"
#endif
