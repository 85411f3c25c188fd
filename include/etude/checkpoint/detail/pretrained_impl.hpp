// The definitions for etude/checkpoint/pretrained.hpp.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "etude/checkpoint/detail/recovery.hpp"
#include "etude/checkpoint/detail/used_weights.hpp"
#include "etude/checkpoint/pretrained.hpp"
#include "etude/core/detail/shared_erased.hpp"
#include "etude/core/detail/tensor_memory.hpp"
#include "etude/core/detail/unloaded.hpp"
#include "etude/formats/weights_file.hpp"

namespace etude {

ETUDE_INLINE Notice LoadReport::notice() const {
  using detail::concat;
  const auto part = [](const char* label, const std::vector<std::string>& names) {
    return names.empty() ? "" : concat("; ", names.size(), " ", label, ": ", detail::list_of(names, 8));
  };
  const std::string faults = part("missing", missing) + part("unexpected", unexpected) + part("mis-shaped", mismatched);
  return {.kind = faults.empty() ? NoticeKind::info : NoticeKind::warning,
          .message = concat("loaded ", loaded.size(), " tensors from ", path, part("excluded", excluded), faults)};
}

namespace detail {

struct WeightSource {
  std::filesystem::path path{};
  std::map<std::string, Shape> shapes{};
  std::function<at::Tensor(const std::string&)> read{};
};

/// The weights that a run hands on. If `export_excludes` has left tensors out of that file, or the file is gone, the
/// best checkpoint serves, or else the latest.
inline std::filesystem::path weights_of_run(const std::filesystem::path& dir) {
  std::filesystem::path newest = newest_in(dir);
  const CheckpointReader saved(newest);
  std::filesystem::path file = recommended_in(dir);
  if (!file.empty() && names_of(WeightsFile(file).shapes()) == names_of(stored_names(saved))) {
    return file;
  }
  const RunHistory history = RunHistory::of(saved);
  for (const std::string& name : history.ranking.best(history.ranking.leading(history.criteria), 1)) {
    if (Store(dir).has(name)) {
      return Store(dir).path_of(name);
    }
  }
  if (!history.ranking.entries.back().may_be_chosen()) {
    throw InputError(concat("the run in ", dir.string(),
                            " has no sound weights: to load its latest all the same, name ", newest.string()));
  }
  return newest;
}

inline WeightSource open_weights(const std::filesystem::path& path) {
  std::error_code code;
  if (!std::filesystem::is_directory(path, code)) {
    const WeightsFile file(path);
    return {path, file.shapes(), [file](const std::string& name) { return file.read(name); }};
  }
  if (newest_in(path) != path) {
    return open_weights(weights_of_run(path));
  }
  if (!std::filesystem::exists(path / kManifestFile, code)) {
    // In the order in which Hugging Face's from_pretrained looks for them.
    for (const char* name :
         {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
      if (std::filesystem::is_regular_file(path / name, code)) {
        return open_weights(path / name);
      }
    }
    throw InputError(path.string() + " is a folder, but no checkpoint or run: name the file of weights in it");
  }
  const std::shared_ptr<const UsedWeights> weights = make_shared_erased<UsedWeights>(path);
  const std::map<std::string, Shape> stored = weights->checkpoint().shapes("model");
  WeightSource source{.path = path, .read = [weights](const std::string& name) { return weights->read(name); }};
  for (const auto& [name, first] : weights->names()) {
    source.shapes[name] = stored.at(first);
  }
  return source;
}

/// PyTorch's two forms of weight norm have the same tensors: "weight_g" is "parametrizations.weight.original0", and
/// "weight_v" is "parametrizations.weight.original1".
inline std::optional<std::string> other_weight_norm_name(const std::string& name) {
  const std::string infix = "parametrizations.";
  const std::size_t last = name.rfind('.') + 1;
  if (name.ends_with("_g") || name.ends_with("_v")) {
    return concat(name.substr(0, last), infix, name.substr(last, name.size() - last - 2),
                  name.ends_with('g') ? ".original0" : ".original1");
  }
  if (const std::size_t at = name.rfind(infix);
      at != std::string::npos && (name.ends_with(".original0") || name.ends_with(".original1"))) {
    return concat(name.substr(0, at), name.substr(at + infix.size(), last - 1 - at - infix.size()),
                  name.ends_with('0') ? "_g" : "_v");
  }
  return std::nullopt;
}

/// Which of a file's tensors goes where.
class LoadPlan {
 public:
  LoadPlan(const NamedTensors& model, const WeightSource& source, const PretrainedOptions& options)
      : source_(source), options_(options), report_{.path = source.path.string()} {
    require_matches("excludes", options.excludes, names_of(model));
    if (!options.dst.empty()) {
      require_matches("dst", {options.dst}, names_of(model));
    }
    for (const auto& [name, shape] : source.shapes) {
      const std::string plain = unwrapped(name);
      if (!any_matches(options.file_excludes, plain) && (options.src.empty() || name_matches(options.src, plain))) {
        unclaimed_.insert(offered_[plain] = name);
      }
    }
    for (const auto& [name, tensor] : model) {
      if (any_matches(options.excludes, name)) {
        excluded_.insert(tensor.unsafeGetTensorImpl());
      }
    }
    for (const auto& [name, tensor] : model) {
      place(name, tensor);
    }
    // A tied weight has been loaded if any of its names was.
    for (const auto& entry : model) {
      if (std::ranges::any_of(copies_, [&](const auto& copy) { return copy.second.is_same(entry.second); })) {
        std::erase(report_.missing, entry.first);
      }
    }
    report_.unexpected = {unclaimed_.begin(), unclaimed_.end()};
    refuse_misfit(model);
    refuse_untied();
  }

  /// Copies the file's tensors into the model.
  LoadReport load() const {
    const at::NoGradGuard no_grad;
    for (const auto& [name, tensor] : copies_) {
      tensor.copy_(source_.read(name));
    }
    return report_;
  }

 private:
  /// Two names of one tensor, or of the same memory, cannot take two values.
  void refuse_untied() const {
    for (const auto& [first, second] : sharing_memory(copies_)) {
      if (const at::Tensor a = source_.read(first), b = source_.read(second);
          a.sizes() == b.sizes() && !a.allclose(b.to(a.scalar_type()), 0, 0, /*equal_nan=*/true)) {
        throw InputError(concat(report_.path, " has different values for ", first, " and ", second,
                                ", which the model ", "ties: untie them, or pass one over with file_excludes"));
      }
    }
  }

  /// Without the prefixes that Python's DistributedDataParallel and torch.compile add.
  static std::string unwrapped(std::string name) {
    while (name.starts_with("module.") || name.starts_with("_orig_mod.")) {
      name.erase(0, name.find('.') + 1);
    }
    return name;
  }

  std::optional<std::string> name_in_file(const std::string& name) const {
    const std::string scoped = options_.src + (options_.src.empty() ? "" : ".") +
                               name.substr(std::min(name.size(), options_.dst.size() + (options_.dst.empty() ? 0 : 1)));
    std::vector<std::string> candidates{name == options_.dst ? options_.src : scoped};
    for (const ScopeRule& rule : options_.scope_map) {
      if (scoped.starts_with(rule.model)) {
        candidates.push_back(rule.file + scoped.substr(rule.model.size()));
      }
    }
    for (const std::string& candidate : std::vector(candidates)) {
      if (const std::optional<std::string> other = other_weight_norm_name(candidate)) {
        candidates.insert(candidates.begin(), *other);
      }
    }
    for (; !candidates.empty(); candidates.pop_back()) {
      if (const auto found = offered_.find(unwrapped(candidates.back())); found != offered_.end()) {
        return source_.shapes.contains(candidates.back()) ? candidates.back() : found->second;
      }
    }
    return std::nullopt;
  }

  void place(const std::string& name, const at::Tensor& tensor) {
    if (!options_.dst.empty() && !name_matches(options_.dst, name)) {
      return;
    }
    const std::optional<std::string> stored = name_in_file(name);
    unclaimed_.erase(stored.value_or(""));
    if (excluded_.contains(tensor.unsafeGetTensorImpl())) {
      report_.excluded.push_back(name);
    } else if (!stored) {
      report_.missing.push_back(name);
    } else if (const at::IntArrayRef shape = source_.shapes.at(*stored); shape != tensor.sizes()) {
      report_.mismatched.push_back(concat(name, " is ", shape, " in the file and ", tensor.sizes(), " in the model"));
    } else {
      report_.loaded.push_back(name);
      copies_.emplace_back(*stored, tensor);
    }
  }

  void refuse_misfit(const NamedTensors& model) const {
    const std::string& path = report_.path;
    if (!report_.mismatched.empty() && (!options_.ignore_init_mismatch || copies_.empty())) {
      throw InputError(concat(path, " does not fit the model: ", list_of(report_.mismatched, 5),
                              ". Use the model that it was made for, or leave these out with ignore_init_mismatch"));
    }
    if (copies_.empty()) {
      throw InputError(concat("nothing in ", path, " matches the model. It has ", list_of(names_of(source_.shapes), 5),
                              "; the model has ", list_of(names_of(model), 5), ". Check the path, or add a scope_map"));
    }
    if (options_.strict && !report_.missing.empty()) {
      throw InputError(concat(path, " lacks ", list_of(report_.missing), ": use the model that it was made for"));
    }
    if (options_.strict && !report_.unexpected.empty()) {
      throw InputError(concat(path, " also has ", list_of(report_.unexpected), ": use the model that it was made for"));
    }
  }

  const WeightSource& source_;
  const PretrainedOptions& options_;
  LoadReport report_;
  std::map<std::string, std::string> offered_;  // the file's names, by their unwrapped form
  std::set<std::string> unclaimed_;
  NamedTensors copies_;             // the model's tensors, by their names in the file
  std::set<const void*> excluded_;  // under any of their names
};

/// Tells `fit` which tensors are pretrained, and which are still random although the user has not said so. A LoRA
/// adapter is meant to start afresh.
inline void mark_tensors(const NamedTensors& model, const LoadReport& report, const PretrainedOptions& options) {
  const std::set<std::string> loaded(report.loaded.begin(), report.loaded.end());
  const std::set<std::string> missing(report.missing.begin(), report.missing.end());
  for (const auto& [name, tensor] : model) {
    if (loaded.contains(name) && (tensor.name().empty() || tensor.name() == kUnloaded)) {
      torch::autograd::impl::set_name(tensor, kPretrained);
    } else if (missing.contains(name) && tensor.name().empty() && !options.ignore_init_mismatch &&
               name.find("lora_") == std::string::npos) {
      torch::autograd::impl::set_name(tensor, kUnloaded);
    }
  }
}

ETUDE_INLINE LoadReport load_weights(const NamedTensors& model, const PretrainedOptions& options) {
  LoadReport report = LoadPlan(model, open_weights(options.path), options).load();
  mark_tensors(model, report, options);
  return report;
}

}  // namespace detail

ETUDE_INLINE PretrainedOptions parse_init_param(const std::string& text) {
  std::error_code code;
  std::vector<std::string> fields = std::filesystem::exists(text, code) ? std::vector{text} : detail::split(text, ':');
  if (fields.size() > 4 || fields.front().empty()) {
    throw InputError("init_param cannot be '" + text + "': write a path, or path:src:dst:excludes");
  }
  fields.resize(4);
  std::vector<std::string> excludes = detail::split(fields[3], ',');
  std::erase(excludes, "");
  return {.path = fields[0], .src = fields[1], .dst = fields[2], .file_excludes = excludes};
}

}  // namespace etude
