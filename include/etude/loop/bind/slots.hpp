// Checks a trainer's template arguments, with one message for a misuse.
#pragma once

#include <concepts>
#include <functional>
#include <type_traits>

#include "etude/core/model.hpp"
#include "etude/core/optimizer.hpp"
#include "etude/core/policy.hpp"
#include "etude/core/scheduler.hpp"
#include "etude/loop/bind/hooks.hpp"

namespace etude::detail {

/// A policy may be given by `std::ref`.
template <class T>
using Bare = std::remove_reference_t<std::unwrap_reference_t<T>>;

template <class T, class Category>
concept InCategory = std::same_as<typename Bare<T>::category, Category>;

template <class Category, class... Policies>
inline constexpr int count_in = (0 + ... + (InCategory<Policies, Category> ? 1 : 0));

template <class T>
constexpr bool check_policy() {
  if constexpr (InCategory<T, ParallelCategory>) {
    static_assert(ParallelPolicy<Bare<T>>, "etude: a parallel policy must meet the concept etude::ParallelPolicy");
  } else if constexpr (InCategory<T, PrecisionCategory>) {
    static_assert(PrecisionPolicy<Bare<T>>,
                  "etude: a precision policy needs start, autocast, loss_scale, min_loss_scale and update_scale");
  } else if constexpr (InCategory<T, CheckpointCategory>) {
    static_assert(SavingPolicy<Bare<T>>, "etude: a checkpoint policy must meet the concept etude::SavingPolicy");
  } else if constexpr (InCategory<T, KernelCategory>) {
    static_assert(KernelChoicePolicy<Bare<T>>, "etude: a kernel policy needs scope(device), which returns a guard");
  } else {
    static_assert(names_a_hook<Bare<T>> || Stateful<Bare<T>>,
                  "etude: an argument after the scheduler is neither a policy nor a callback. A callback needs a hook "
                  "such as `void on_update_end(etude::Run&)`: check the spelling");
  }
  return true;
}

/// Gives one message for the first slot that is wrong, and says whether all are right.
template <class M, class O, class S, class... Policies>
constexpr bool check_slots() {
  if constexpr (!Model<M>) {
    static_assert(Model<M>,
                  "etude: the trainer's first argument must be a torch::nn module holder, a std::shared_ptr to a "
                  "module, or etude::with_loss(module, fn), which is also how to pass a TorchScript module");
  } else if constexpr (!Optimizer<O>) {
    static_assert(Optimizer<O>,
                  "etude: the trainer's second argument must be an optimizer, such as etude::AdamW{}. Pass one of "
                  "LibTorch's as etude::stock<torch::optim::X>(options)");
  } else if constexpr (!Scheduler<S>) {
    static_assert(Scheduler<S>,
                  "etude: the trainer's third argument must be a scheduler: etude::ConstantLr{}, or a type with "
                  "`Cadence cadence() const` and `double rate(double base, int64_t step) const`");
  } else {
    static_assert(count_in<ParallelCategory, Policies...> <= 1, "etude: a trainer takes one parallel policy: drop one");
    static_assert(count_in<PrecisionCategory, Policies...> <= 1,
                  "etude: a trainer takes one precision policy: drop one");
    static_assert(count_in<CheckpointCategory, Policies...> <= 1,
                  "etude: a trainer takes one checkpoint policy: drop one");
    static_assert(count_in<KernelCategory, Policies...> <= 1, "etude: a trainer takes one kernel policy: drop one");
    return (check_policy<Policies>() && ...);
  }
  return false;
}

}  // namespace etude::detail
