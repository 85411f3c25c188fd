// A program with one module's tensors, and how that program is run.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "etude/exported/detail/passes/passes.hpp"
#include "etude/exported/detail/program.hpp"
#include "etude/exported/detail/shared_weights.hpp"
#include "etude/kernels/detail/mode.hpp"

namespace etude::detail::pt2 {

/// A graph after the passes. A module shares it with its copies, so any thread may call it.
class RewrittenGraph {
 public:
  explicit RewrittenGraph(Graph graph) : plain_(with_own_losses(std::move(graph))) {}

  const Graph& plain() const { return plain_; }

  /// The graph that runs under KernelPolicy.
  const Graph& fused(at::Device device) {
    const std::scoped_lock lock(mutex_);
    std::optional<Graph>& made = fused_[device.is_cpu() ? 0 : 1];
    if (!made) {
      const c10::InferenceMode trainable(false);
      made = with_fused_operators(plain_, !device.is_cpu());
    }
    return *made;
  }

 private:
  Graph plain_;
  std::mutex mutex_;
  std::array<std::optional<Graph>, 2> fused_;  // for the CPU, and for a GPU
};

/// Several threads may run it, and copy it, at once.
class BoundProgram {
 public:
  /// From the user's inputs to the user's outputs.
  using Body = std::function<Values(const Values&)>;
  /// Calls the body with the inputs, in its own way.
  using Caller = std::function<Values(const BoundProgram&, const Body&, const Values&)>;

  /// `arguments` are the graph's inputs, without the user's.
  BoundProgram(std::shared_ptr<const Program> program, Values arguments)
      : program_(std::move(program)), arguments_(std::move(arguments)) {
    run_as(program_->graph());
  }

  /// The same program for a copy of the module, whose tensors the copier has made. A constant is shared, unless its
  /// memory is that of such a tensor, or among the `written`.
  BoundProgram(const BoundProgram& source, TensorCopier& copier, const std::set<const c10::StorageImpl*>& written)
      : program_(source.program_), rewritten_(source.rewritten_), arguments_(source.arguments()) {
    for (c10::IValue& argument : arguments_) {
      if (argument.isTensor() &&
          (copier.has_storage_of(argument.toTensor()) || written.contains(storage_of(argument.toTensor())))) {
        argument = copier(argument.toTensor());
      }
    }
  }

  const Program& program() const { return *program_; }
  const Graph& graph() const { return program_->graph(); }

  /// The graph's inputs, without the user's.
  Values arguments() const {
    const std::scoped_lock lock(mutex_);
    return arguments_;
  }

  /// Runs this graph in place of the file's own, which it was made from.
  void run_as(Graph graph) { rewritten_ = make_shared_erased<RewrittenGraph>(std::move(graph)); }

  const Graph& fused(at::Device device) const { return rewritten_->fused(device); }

  /// With `shared`, the graph reads the views of the weights that the module shares.
  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs, const RunContext& context,
                              const SharedWeights::Reading* shared, const Caller& caller = {}) {
    const Values given = program_->checked(inputs, context.device);
    move_constants(context.device);
    const Body body = [&](const Values& values) {
      Values all = arguments();
      if (shared != nullptr) {
        shared->substitute(all);
      }
      const bool fuses = kernels::current_mode() == kernels::Mode::on;
      return program_->run(fuses ? fused(context.device) : rewritten_->plain(), std::move(all), values, context);
    };
    const Values results = caller ? caller(*this, body, given) : body(given);
    std::vector<at::Tensor> outputs(results.size());
    std::ranges::transform(results, outputs.begin(), as_tensor);
    return outputs;
  }

  /// The tensors that the graph reads, and that are neither the user's nor the module's.
  std::vector<at::Tensor> constants() const {
    const std::scoped_lock lock(mutex_);
    std::vector<at::Tensor> tensors(program_->constants().size());
    std::ranges::transform(program_->constants(), tensors.begin(),
                           [&](std::size_t place) { return arguments_[place].toTensor(); });
    return tensors;
  }

  /// Adds the memory of the weights, buffers and constants that the graph may write to.
  void list_written(std::set<const c10::StorageImpl*>& storages) const {
    const Values all = arguments();
    const std::vector<bool>& written = program_->written_arguments();
    for (std::size_t place = 0; place < all.size(); ++place) {
      if (written[place] && all[place].isTensor()) {
        storages.insert(storage_of(all[place].toTensor()));
      }
    }
  }

 private:
  void move_constants(at::Device device) {
    const std::scoped_lock lock(mutex_);
    for (const std::size_t place : program_->moving_constants()) {
      if (arguments_[place].toTensor().device() != device) {
        const c10::InferenceMode trainable(false);
        arguments_[place] = arguments_[place].toTensor().to(device);
      }
    }
  }

  /// The caller may write to an output, so no output is a view of shared memory.
  static at::Tensor as_tensor(const c10::IValue& value) {
    if (value.isScalar()) {
      return c10::scalar_to_tensor(value.toScalar());
    }
    const at::Tensor tensor = value.isTensor() ? value.toTensor() : at::Tensor();
    return SharedWeights::is_view(tensor) ? tensor.clone() : tensor;
  }

  std::shared_ptr<const Program> program_;
  std::shared_ptr<RewrittenGraph> rewritten_;
  mutable std::mutex mutex_;  // for the constants among the arguments
  Values arguments_;
};

}  // namespace etude::detail::pt2
