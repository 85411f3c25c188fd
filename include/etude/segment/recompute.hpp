// Activation checkpointing.
#pragma once

#include "etude/core/model.hpp"
#include "etude/segment/detail/recomputed_call.hpp"

namespace etude {

/// Returns the call's result, but keeps only the arguments for backward, and runs the call again there: with the same
/// random numbers and autocast, and without a second change to the module's buffers. The forms are
///
///     recompute(module, arguments...)            calls module->forward(arguments...)
///     recompute(module, function, arguments...)  calls the function, which uses that module
///     recompute(function, arguments...)          for a function that changes no buffer
///
/// Arguments and results may be tensors, standard containers of them, and other values. The function is copied, and
/// its references must live until backward has run. Throws Error if the function uses a tensor with a gradient
/// that is neither a weight nor an argument.
template <class First, class... Rest>
auto recompute(const First& first, Rest... rest) {  // NOLINT(performance-unnecessary-value-param): they are moved
  if constexpr (!detail::AnyModule<First>) {
    return detail::recompute_in<std::decay_t<First>>(std::nullopt, first, std::move(rest)...);
  } else if constexpr (requires { std::invoke(rest...); }) {
    return detail::recompute_in(ModuleView(first), std::move(rest)...);
  } else {
    return detail::recompute_in(ModuleView(first), detail::forward_of(first), std::move(rest)...);
  }
}

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/segment/detail/recompute_impl.hpp"
#endif
