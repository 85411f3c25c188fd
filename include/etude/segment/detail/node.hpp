// One autograd node that stands for a whole segment.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <functional>

#include "etude/core/model.hpp"
#include "etude/segment/detail/leaves.hpp"

namespace etude::detail {

/// From a segment's tensor arguments to its tensor results.
using Segment = std::function<Tensors(const Tensors&)>;

/// The wrapper whose segment is running on this thread.
enum class Wrapper : std::uint8_t { none, recompute, graphed };
inline thread_local Wrapper running_wrapper = Wrapper::none;

inline void refuse_inside(Wrapper outer) {
  if (running_wrapper == outer) {
    throw Error("etude::graphed and etude::recompute cannot be inside each other: wrap each segment in one of them");
  }
}

/// The node's inputs are the segment's arguments and weights, so each weight gets its gradient once and in the usual
/// way, which the parallel policies rely on.
struct SegmentNode : torch::autograd::Function<SegmentNode> {
  /// From the inputs that were kept and the results' gradients, to the gradients of all the inputs.
  using Backward = std::function<Tensors(const Tensors& kept, const Tensors& grads)>;

  /// Gives `results` this node as their history. The first `kept` inputs are held until the node's backward.
  /// This function and its callers are templates only so that a program without segments does not compile the node.
  template <class = void>
  static Tensors attach(Tensors results, const Tensors& inputs, std::size_t kept, Backward backward) {
    if (results.empty()) {
      return {};
    }
    const auto body = c10::make_intrusive<Body>();
    body->results = std::move(results);
    body->kept = kept;
    body->backward = std::move(backward);
    return apply(at::TensorList(inputs), body);
  }

  struct Body : torch::CustomClassHolder {
    Tensors results;  // on their way out
    std::size_t kept = 0;
    Backward backward;
  };

  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                         const c10::intrusive_ptr<Body>& body) {
    context->set_materialize_grads(false);
    context->save_for_backward(inputs.slice(0, body->kept).vec());
    context->saved_data["body"] = c10::IValue::make_capsule(body);
    return std::exchange(body->results, {});
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    if (at::GradMode::is_enabled()) {
      throw Error("etude::graphed and etude::recompute give no second derivative: call this segment directly");
    }
    const auto body = c10::static_intrusive_pointer_cast<Body>(context->saved_data["body"].toCapsule());
    Tensors all = body->backward(context->get_saved_variables(), grads);
    all.emplace_back();  // for the body
    return all;
  }
};

/// The gradient of each of `leaves`, or an undefined tensor. A result whose seed is undefined is left out.
inline Tensors gradients_of(const Tensors& results, const Tensors& seeds, const Tensors& leaves) {
  Tensors roots;
  Tensors given;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (seeds[i].defined()) {
      roots.push_back(results[i]);
      given.push_back(seeds[i]);
    }
  }
  Tensors wanted = leaves;
  std::erase_if(wanted, [](const at::Tensor& leaf) { return !leaf.requires_grad(); });
  // A weight's hooks run when the node hands its gradient on, and must not run here too.
  std::vector<std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>> hooks(wanted.size());
  const auto swap_hooks = [&] {
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      hooks[i].swap(torch::autograd::impl::hooks(wanted[i]));
    }
  };
  swap_hooks();
  const auto put_back = c10::make_scope_exit(swap_hooks);
  const Tensors found = roots.empty() || wanted.empty()
                            ? Tensors(wanted.size())
                            : torch::autograd::grad(roots, wanted, given, false, false, /*allow_unused=*/true);
  Tensors all(leaves.size());
  for (std::size_t i = 0, next = 0; i < leaves.size(); ++i) {
    all[i] = leaves[i].requires_grad() ? found[next++] : at::Tensor();
  }
  return all;
}

/// The function of the form `wrapper(module, arguments...)`.
template <class Module>
auto forward_of(const Module& given) {
  return [module = given](auto&... arguments) mutable { return module->forward(arguments...); };
}

}  // namespace etude::detail
