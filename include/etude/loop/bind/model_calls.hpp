// Calls a model's steps and its optional members, whichever form it has.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <type_traits>

#include "etude/core/model.hpp"

namespace etude::detail {

template <class T>
concept Output = std::convertible_to<T, StepOutput>;

template <class M>
ModuleView view_of(const M& model) {
  if constexpr (is_with_loss<M>) {
    return ModuleView(model.module);
  } else {
    return ModuleView(model);
  }
}

template <class M>
std::string class_name_of(const M& model) {
  if constexpr (is_with_loss<M>) {
    return class_name_of(model.module);
  } else if constexpr (std::same_as<M, torch::jit::Module>) {
    return model.type()->name().value_or(c10::QualifiedName("ScriptModule")).name();
  } else {
    if constexpr (requires { std::string(model->python_class()); }) {
      if (std::string name(model->python_class()); !name.empty()) {
        return name;
      }
    }
    return static_cast<const torch::nn::Module&>(*model).name();
  }
}

template <class M>
std::map<std::string, std::int64_t> fused_operators_of(M& model) {
  if constexpr (is_with_loss<M>) {
    return fused_operators_of(model.module);
  } else if constexpr (requires { std::map<std::string, std::int64_t>(model->fused_operators()); }) {
    return model->fused_operators();
  } else {
    return {};
  }
}

/// Calls the module's `set_num_updates`; empty if it has none.
template <class M>
std::function<void(std::int64_t)> update_counter_of(M& model) {
  if constexpr (is_with_loss<M>) {
    return update_counter_of(model.module);
  } else if constexpr (std::same_as<M, torch::jit::Module>) {
    if (const auto method = model.find_method("set_num_updates")) {
      return [method](std::int64_t updates) { (*method)({updates}); };
    }
  } else if constexpr (requires { model->set_num_updates(std::int64_t{}); }) {
    return [&model](std::int64_t updates) { model->set_num_updates(updates); };
  } else {
    static_assert(
        !requires { &std::remove_cvref_t<decltype(*model)>::set_num_updates; },
        "etude: the model's set_num_updates must take one int64_t");
  }
  return {};
}

template <class M, class Batch>
StepOutput train_step(M& model, Batch& batch) {
  if constexpr (requires { requires Output<decltype(model.step(model.module, batch))>; }) {
    return model.step(model.module, batch);
  } else if constexpr (requires { requires Output<decltype(model->forward(batch))>; }) {
    return model->forward(batch);
  } else {
    static_assert(sizeof(M) == 0,
                  "etude: the model has no step for this batch type. Give the module `etude::StepOutput forward(const "
                  "Batch&)`, or wrap it: etude::with_loss(module, [](auto& module, const Batch& batch) -> "
                  "etude::StepOutput { ... })");
    return {};
  }
}

template <class M, class Batch>
StepOutput validation_step(M& model, Batch& batch) {
  if constexpr (requires { requires Output<decltype(model.validation_step(model.module, batch))>; }) {
    return model.validation_step(model.module, batch);
  } else if constexpr (requires { requires Output<decltype(model->validation_step(batch))>; }) {
    return model->validation_step(batch);
  } else {
    constexpr bool wrong = requires { &std::remove_cvref_t<decltype(*model)>::validation_step; } ||
                           requires { requires !std::same_as<decltype(model.step), decltype(model.validation_step)>; };
    static_assert(!wrong, "etude: the model's validation step must take the batch and return etude::StepOutput");
    return train_step(model, batch);
  }
}

/// Calls the model's `term_weights`; empty if it has none for this batch type, or its `has_terms()` says no.
template <class Batch, class M>
std::function<TermWeights(const Batch&)> term_weights_of(M& model) {
  if constexpr (requires(const Batch& batch) { TermWeights(model.term_weights(batch)); }) {
    return [&model](const Batch& batch) { return model.term_weights(batch); };
  } else if constexpr (requires { model.term_weights; }) {
    static_assert(
        sizeof(M) == 0,
        "etude: the function for with_term_weights must take the batch as const, and return etude::TermWeights");
    return {};
  } else if constexpr (is_with_loss<M>) {
    return term_weights_of<Batch>(model.module);
  } else if constexpr (requires(const Batch& batch) { TermWeights(model->term_weights(batch)); }) {
    if constexpr (requires { bool(model->has_terms()); }) {
      if (!model->has_terms()) {
        return {};
      }
    }
    return [&model](const Batch& batch) { return model->term_weights(batch); };
  } else {
    static_assert(
        !requires(Batch& batch) { model->term_weights(batch); },
        "etude: the model's term_weights must take the batch as const, and return etude::TermWeights");
    return {};
  }
}

}  // namespace etude::detail
