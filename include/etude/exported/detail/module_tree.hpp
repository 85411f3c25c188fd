// Builds the Python model's tree of modules, which hold its tensors and have no forward of their own.
#pragma once

#include <torch/nn/module.h>

#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/module_view.hpp"
#include "etude/exported/detail/graph.hpp"
#include "etude/exported/detail/schema.hpp"
#include "etude/exported/detail/shared_weights.hpp"

namespace etude::detail::pt2 {

class ModuleTree {
 public:
  static constexpr std::ptrdiff_t kMaxDepth = 64;
  static constexpr std::size_t kMaxModules = 100'000;

  enum class Kind : std::uint8_t { trained, frozen, buffer, non_persistent };

  /// Gives the tensor of this name: the tensor that was added first, since all graphs share one set of weights.
  at::Tensor add(const std::string& name, const at::Tensor& tensor, Kind kind) {
    const auto [entry, fresh] = tensors_.emplace(name, tensor);
    if (fresh) {
      expect(kind != Kind::trained || tensor.is_floating_point() || tensor.is_complex(), "an integer has a gradient");
      added_.emplace_back(name, kind);
    } else if (entry->second.sizes() != tensor.sizes() || entry->second.dtype() != tensor.dtype()) {
      refuse_damaged("its graphs disagree about '" + name + "'");
    }
    return entry->second;
  }

  /// Call for each parameter that a graph reads.
  void note_read(const at::Tensor& parameter) {
    if (parameter.scalar_type() == at::kFloat) {
      float_weights_.emplace(parameter.unsafeGetTensorImpl(), parameter);
    }
  }

  /// The tree of a copy of the module, which has yet to be built.
  ModuleTree copy(TensorCopier& copier) const {
    ModuleTree tree;
    for (const auto& [name, kind] : added_) {
      const at::Tensor& tensor = tensors_.at(name);
      const Kind parameter = tensor.requires_grad() ? Kind::trained : Kind::frozen;
      tree.add(name, copier(tensor), is_parameter(kind) ? parameter : kind);
    }
    for (const auto& entry : float_weights_) {
      const at::Tensor weight = copier(entry.second);
      tree.float_weights_.emplace(weight.unsafeGetTensorImpl(), weight);
    }
    return tree;
  }

  /// The parameters that are frozen now, and whose memory is neither among the `written` nor any other kind of
  /// tensor's.
  std::vector<at::Tensor> frozen(std::set<const c10::StorageImpl*> written) const {
    std::vector<at::Tensor> weights;
    for (const auto& [name, kind] : added_) {
      if (const at::Tensor& tensor = tensors_.at(name); is_parameter(kind) && !tensor.requires_grad()) {
        weights.push_back(tensor);
      } else {
        written.insert(storage_of(tensor));
      }
    }
    std::erase_if(weights, [&](const at::Tensor& weight) {
      return !weight.has_storage() || weight.numel() == 0 || written.contains(storage_of(weight));
    });
    return weights;
  }

  /// Whether the root has just what `build` has given it.
  bool is_all_of(const torch::nn::Module& root) const {
    return root.parameters().size() + root.buffers().size() == added_.size() &&
           root.modules(/*include_self=*/false).size() == modules_.size();
  }

  /// For a run on `device`.
  RunContext context(at::Device device) const {
    RunContext context(device);
    for (const auto& entry : float_weights_) {
      context.weight_dtypes.set(static_cast<std::size_t>(entry.second.scalar_type()));
    }
    return context;
  }

  /// Call once. `types` has the class of each module that is called, which may have no tensors.
  void build(torch::nn::Module& root, const std::map<std::string, std::string>& types) {
    for (const auto& [name, kind] : added_) {
      require_valid(name);
      torch::nn::Module& owner = parent_of(name, root, types);
      const at::Tensor& tensor = tensors_.at(name);
      if (is_parameter(kind)) {
        owner.register_parameter(last_part(name), tensor, kind == Kind::trained);
      } else {
        owner.register_buffer(last_part(name), kind == Kind::buffer ? tensor : non_persistent(tensor));
      }
    }
    for (const auto& entry : types) {
      require_valid(entry.first);
      module_at(entry.first, root, types);
    }
  }

  /// All but the root, by path.
  const std::map<std::string, std::shared_ptr<torch::nn::Module>>& modules() const { return modules_; }

  /// Where the first tensor is; nothing if the model has none.
  std::optional<at::Device> device() const {
    return tensors_.empty() ? std::nullopt : std::optional(tensors_.begin()->second.device());
  }

 private:
  using Types = std::map<std::string, std::string>;

  static bool is_parameter(Kind kind) { return kind == Kind::trained || kind == Kind::frozen; }

  static std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

  static void require_valid(const std::string& name) {
    expect(("." + name + ".").find("..") == std::string::npos, "a name has an empty part");
    if (std::ranges::count(name, '.') > kMaxDepth) {
      throw Refusal(concat("its modules are nested more than ", kMaxDepth, " deep, which is the limit"));
    }
  }

  torch::nn::Module& parent_of(const std::string& name, torch::nn::Module& root, const Types& types) {
    const std::size_t dot = name.rfind('.');
    return dot == std::string::npos ? root : module_at(name.substr(0, dot), root, types);
  }

  torch::nn::Module& module_at(const std::string& path, torch::nn::Module& root, const Types& types) {
    if (!modules_.contains(path)) {
      if (modules_.size() >= kMaxModules) {
        throw Refusal(concat("it has more than ", kMaxModules, " modules, which is the limit"));
      }
      // A container such as ModuleList is never called, so the file does not give its class.
      const std::string type = types.contains(path) ? last_part(types.at(path)) : "Module";
      const auto made = std::make_shared<torch::nn::Module>(type);
      modules_[path] = parent_of(path, root, types).register_module(last_part(path), made);
    }
    return *modules_.at(path);
  }

  std::map<std::string, at::Tensor> tensors_;
  std::vector<std::pair<std::string, Kind>> added_;
  std::map<const c10::TensorImpl*, at::Tensor> float_weights_;  // that the file has in fp32
  std::map<std::string, std::shared_ptr<torch::nn::Module>> modules_;
};

}  // namespace etude::detail::pt2
