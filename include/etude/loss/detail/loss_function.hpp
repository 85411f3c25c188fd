// Puts a loss with its output layer into autograd's graph.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/types.h>

#include <optional>
#include <vector>

#include "etude/core/error.hpp"

namespace etude::detail::loss {

/// A loss's differentiable inputs, or their gradients. Without a weight, `states` is the logits themselves. Only a
/// joiner has `predicted`.
template <class T>
struct Inputs {
  T states{};
  T predicted{};
  T weight{};
  T bias{};
};

/// The dtype of the softmax, and of the sums.
inline at::ScalarType wide_dtype(at::ScalarType dtype) { return dtype == at::kDouble ? at::kDouble : at::kFloat; }

/// The dtype of the matrix products: the dtype that `linear` would use here.
inline at::ScalarType product_dtype(const Inputs<at::Tensor>& inputs) {
  const at::ScalarType own = inputs.states.scalar_type();
  if (!inputs.weight.defined()) {
    return own;
  }
  if (const at::DeviceType device = inputs.states.device().type();
      own != at::kDouble && at::autocast::is_autocast_enabled(device)) {
    return at::autocast::get_autocast_dtype(device);
  }
  if (inputs.weight.scalar_type() != own) {
    throw InputError(concat("the loss's weight is ", inputs.weight.scalar_type(), ", and its first argument ", own,
                            ": cast one of them, or use autocast"));
  }
  return own;
}

inline Inputs<bool> wanted_grads(const Inputs<at::Tensor>& inputs) {
  const auto wants = [](const at::Tensor& x) { return at::GradMode::is_enabled() && x.defined() && x.requires_grad(); };
  return {wants(inputs.states), wants(inputs.predicted), wants(inputs.weight), wants(inputs.bias)};
}

inline bool any_of(const Inputs<bool>& wanted) {
  return wanted.states || wanted.predicted || wanted.weight || wanted.bias;
}

inline void refuse_second_derivative() {
  if (at::GradMode::is_enabled()) {
    throw Error("etude's losses have no second derivative: call backward without create_graph");
  }
}

/// One call of a loss. Both passes run with autograd and autocast turned off.
class Loss : public torch::CustomClassHolder {
 public:
  virtual at::Tensor forward(const Inputs<at::Tensor>& inputs) = 0;
  virtual Inputs<at::Tensor> backward(const Inputs<at::Tensor>& inputs, const at::Tensor& upstream) = 0;
};

struct LossFunction : torch::autograd::Function<LossFunction> {
  using Optional = std::optional<at::Tensor>;

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& states,
                            const Optional& predicted, const Optional& weight, const Optional& bias,
                            const c10::intrusive_ptr<Loss>& loss) {
    const at::Tensor none;
    const Inputs<at::Tensor> inputs{states, predicted.value_or(none), weight.value_or(none), bias.value_or(none)};
    context->save_for_backward({inputs.states, inputs.predicted, inputs.weight, inputs.bias});
    context->saved_data["loss"] = c10::IValue::make_capsule(loss);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return loss->forward(inputs);
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& upstream) {
    refuse_second_derivative();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    const auto loss = c10::static_intrusive_pointer_cast<Loss>(context->saved_data["loss"].toCapsule());
    const Inputs<at::Tensor> grads = loss->backward({saved[0], saved[1], saved[2], saved[3]}, upstream[0]);
    return {grads.states, grads.predicted, grads.weight, grads.bias, at::Tensor()};
  }
};

inline at::Tensor apply_loss(const Inputs<at::Tensor>& inputs, const c10::intrusive_ptr<Loss>& loss) {
  using Optional = LossFunction::Optional;
  return LossFunction::apply(inputs.states, Optional(inputs.predicted), Optional(inputs.weight), Optional(inputs.bias),
                             loss);
}

}  // namespace etude::detail::loss
