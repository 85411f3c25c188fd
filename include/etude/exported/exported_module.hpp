// Models that were exported from Python with `torch.export`.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "etude/core/detail/state_traits.hpp"
#include "etude/core/error.hpp"
#include "etude/core/step_output.hpp"
#include "etude/data/speech_batch.hpp"
#include "etude/exported/exported_options.hpp"
#include "etude/exported/size_range.hpp"

namespace etude {

namespace detail {
class ExportedFile;
namespace pt2 {
class BoundProgram;
}

/// A base that comes before Module, so that the file outlives the module's tensors. LibTorch may crash if two threads
/// drop the last two references to a copy-on-write storage at once, and the copies' files hold one last reference.
class HoldsExportedFile {
 protected:
  std::shared_ptr<ExportedFile> file_;
};
}  // namespace detail

class ExportedModule;

/// A module with the Python model's tree of names, its tied weights and its frozen ones. It calls the file's operators
/// under ordinary autograd, on the device that its weights are on. Several threads may run its graphs and copy it at
/// once, while nothing writes to the module, as training and a training graph's BatchNorm do.
class ExportedModuleImpl : private detail::HoldsExportedFile, public torch::nn::Module {
 public:
  /// The same as `load_exported`.
  explicit ExportedModuleImpl(const std::filesystem::path& path, const ExportedOptions& options = {});

  /// The same as `load_exported` of bytes.
  ExportedModuleImpl(std::span<const std::byte> bytes, const ExportedOptions& options, const std::string& name);

  /// For `clone` and `lazy_clone`.
  ExportedModuleImpl(const ExportedModuleImpl& source, const detail::CopyOptions& options);

  /// A cheap copy, with the same ties, modes and wrappers. It shares the graphs, and the memory of each parameter that
  /// is frozen now until either module writes to that parameter. So nothing that is done to one module changes the
  /// other.
  ExportedModule lazy_clone() const;

  /// A copy with weights and buffers of its own, on `device` if that is given.
  std::shared_ptr<torch::nn::Module> clone(const std::optional<at::Device>& device = std::nullopt) const override;

  /// Runs the graph for the module's mode. Inputs and outputs are flattened. Arguments that were no tensors at the
  /// export are left out; an output that is a number becomes a tensor, and None an undefined one. Throws InputError for
  /// inputs that the export does not allow.
  std::vector<at::Tensor> forward(const std::vector<at::Tensor>& inputs);

  /// Runs the graph as `forward` does, and gives the loss, its terms, the weight and the stats that `etude-export` has
  /// named. It throws as `forward` does.
  StepOutput step(const std::vector<at::Tensor>& inputs);

  /// Whether the loss has terms, each with a weight of its own.
  bool has_terms() const;

  /// The weights of the loss's terms for the inputs of `step`, computed on the host without the model. Empty if the
  /// file has no terms or does not take these inputs. The trainer calls it for a batch that is such a list.
  TermWeights term_weights(const std::vector<at::Tensor>& inputs) const;

  /// The terms' weights for the inputs speech, speech_lengths, text and text_lengths, and the batch's further inputs.
  template <std::derived_from<SpeechBatch> Batch>
  TermWeights term_weights(const Batch& batch) const {
    std::vector<at::Tensor> inputs{batch.speech.values, batch.speech.lengths, batch.text.values, batch.text.lengths};
    inputs.insert(inputs.end(), batch.inputs.begin(), batch.inputs.end());
    return term_weights(inputs);
  }

  /// Whether the file has a graph of this name. Training's is "model", and evaluation's "eval".
  bool has_graph(const std::string& name) const;

  /// The sizes of an input's dimension that all of these graphs take, as far as the file has them.
  SizeRange input_range(std::size_t input, std::size_t dim,
                        const std::vector<std::string>& graphs = {"model", "eval"}) const;

  /// Runs the named graph, whatever the module's mode. It throws as `forward` does.
  std::vector<at::Tensor> run(const std::string& name, const std::vector<at::Tensor>& inputs);

  /// Runs each call of these submodules under `etude::recompute`, in place of the submodules that were named before. A
  /// `*` stands for one level: "encoder.layers.*". Throws InputError for a name that matches nothing.
  template <class = void>
  void recompute(const std::vector<std::string>& names);

  /// As `recompute`, but under `etude::graphed`. The name "" is the whole model with its loss, which then writes to
  /// none of the caller's inputs. In a model that skips layers at random, it is each of those layers instead.
  template <class = void>
  void graphed(const std::vector<std::string>& names);

  /// Whether the training graph reads a tensor's value on the host, as `item` does. Such a graph cannot be captured
  /// whole, and may take the greatest length for the padded size.
  bool reads_values() const;

  /// Whether the training graph chooses at random which of its parts to run, as with layer drop.
  bool skips_layers() const;

  /// How many patterns of the training graph become each fused operator under KernelPolicy on the module's device, by
  /// the operator's name.
  std::map<std::string, std::int64_t> fused_operators() const;

  /// The name of the model's class in Python; empty if the file does not have it.
  const std::string& python_class() const;

  /// The record that `etude-export` has made of the model; null for a file from plain `torch.export.save`.
  const nlohmann::json& metadata() const;

  /// The files that `etude-export` has packed beside the model, such as its tokenizer: their bytes by name.
  const std::map<std::string, std::string>& files() const;

  /// What messages call the file: its path, or the name that came with its bytes.
  const std::string& file_name() const;

  /// The graph of this name, which the file must have.
  const detail::pt2::BoundProgram& program(detail::Internal key, const std::string& name) const;

 private:
  /// LibTorch calls it when the module's parent is cloned.
  void clone_(torch::nn::Module& other, const std::optional<at::Device>& device) override;
};

/// The module holder that `load_exported` gives.
TORCH_MODULE(ExportedModule);

/// Reads a `.pt2` file from `etude-export` or `torch.export.save`. Nothing in it is run as code or as a pickle. A file
/// that is damaged, or that has an operator which is unknown or reaches outside tensors, is an InputError.
ExportedModule load_exported(const std::filesystem::path& path, const ExportedOptions& options = {});

/// Reads such a file from its bytes, which are not needed afterwards. Messages call the file by `name`.
ExportedModule load_exported(std::span<const std::byte> bytes, const ExportedOptions& options = {},
                             const std::string& name = "the .pt2 file in memory");

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/exported/detail/exported_module_impl.hpp"
#endif
