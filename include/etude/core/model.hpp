// The Model slot: a module whose forward reports its loss, or any module with a loss function around it.
#pragma once

#include <memory>
#include <utility>

#include "etude/core/detail/model_traits.hpp"
#include "etude/core/module_view.hpp"
#include "etude/core/step_output.hpp"

namespace etude {

/// A module and the functions that turn its output into a loss. `with_loss` makes one.
template <class Module, class Step, class ValidationStep>
struct WithLoss {
  /// The module that is trained.
  Module module;
  /// Takes the module and a batch, and gives the StepOutput.
  Step step;
  /// The same, for validation.
  ValidationStep validation_step;
};

/// Trains any torch::nn or TorchScript module: `step(module, batch)` returns the StepOutput. Validation calls
/// `validation_step` in the same way, which may also decode.
template <class Module, class Step, class ValidationStep>
WithLoss<Module, Step, ValidationStep> with_loss(Module module, Step step, ValidationStep validation_step) {
  static_assert(detail::AnyModule<Module>,
                "etude: with_loss takes a torch::nn module holder, a std::shared_ptr to a torch::nn::Module, or a "
                "torch::jit::Module");
  return {std::move(module), std::move(step), std::move(validation_step)};
}

/// The same, with one function for training and validation.
template <class Module, class Step>
WithLoss<Module, Step, Step> with_loss(Module module, Step step) {
  return with_loss(std::move(module), step, step);
}

/// A WithLoss whose step gives `StepOutput::terms`. `with_term_weights` makes one.
template <class Model, class Weigh>
struct WithTermWeights : Model {
  /// Takes a batch, and gives its TermWeights.
  Weigh term_weights;
};

/// Gives a `with_loss` model the function from a batch to its TermWeights, where its module has no such member.
template <class Module, class Step, class ValidationStep, class Weigh>
WithTermWeights<WithLoss<Module, Step, ValidationStep>, Weigh> with_term_weights(
    WithLoss<Module, Step, ValidationStep> model, Weigh weigh) {
  return {std::move(model), std::move(weigh)};
}

/// What the Model slot takes.
template <class T>
concept Model = detail::NativeModule<T> || detail::is_with_loss<T>;

}  // namespace etude
