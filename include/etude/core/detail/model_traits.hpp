// Recognises the kinds of model.
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <memory>

namespace etude {

template <class Module, class Step, class ValidationStep>
struct WithLoss;
template <class Model, class Weigh>
struct WithTermWeights;

namespace detail {

template <class T>
inline constexpr bool is_module_pointer = false;
template <std::derived_from<torch::nn::Module> T>
inline constexpr bool is_module_pointer<std::shared_ptr<T>> = true;

// A holder claims to be constructible from anything, so it has to be recognised by its base.
template <class T>
concept NativeModule = torch::detail::is_module_holder<T>::value || is_module_pointer<T>;

template <class T>
concept AnyModule = NativeModule<T> || std::same_as<T, torch::jit::Module>;

template <class T>
inline constexpr bool is_with_loss = false;
template <class Model, class Weigh>
inline constexpr bool is_with_loss<WithTermWeights<Model, Weigh>> = true;
template <class Module, class Step, class ValidationStep>
inline constexpr bool is_with_loss<WithLoss<Module, Step, ValidationStep>> = true;

}  // namespace detail
}  // namespace etude
