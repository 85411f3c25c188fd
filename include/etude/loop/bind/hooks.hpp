// Finds the hooks that callbacks and reporters have, and calls them in the order given.
#pragma once

#include <concepts>
#include <functional>
#include <type_traits>
#include <vector>

#include "etude/core/report.hpp"
#include "etude/core/run.hpp"
#include "etude/core/run_plan.hpp"
#include "etude/core/task_progress.hpp"

namespace etude::detail {

// Each hook: its name and its arguments.
#define ETUDE_FOR_EACH_HOOK(X)                        \
  X(on_fit_begin, Run&)                               \
  X(on_fit_end, Run&)                                 \
  X(on_epoch_begin, Run&)                             \
  X(on_epoch_end, Run&)                               \
  X(on_update_begin, Run&)                            \
  X(on_update_end, Run&)                              \
  X(on_validation_begin, Run&)                        \
  X(on_validation_end, Run&)                          \
  X(on_before_optimizer_step, Run&, const Gradients&) \
  X(on_fit_failure, const std::exception_ptr&)        \
  X(on_report, const Report&)                         \
  X(on_notice, const Notice&)                         \
  X(on_plan, const RunPlan&)                          \
  X(on_progress, const TaskProgress&)                 \
  X(on_summary, const Summary&)

// NOLINTBEGIN(bugprone-macro-parentheses,readability-simplify-boolean-expr): the macros splice names and types
#define ETUDE_DECLARE(name, ...) int name;
struct HookNames {
  ETUDE_FOR_EACH_HOOK(ETUDE_DECLARE)
};
#undef ETUDE_DECLARE

// A name that T also has is ambiguous in this class, whatever T's signature, overloads or access.
template <class T>
struct WithHookNames : std::conditional_t<std::is_class_v<T> && !std::is_final_v<T>, T, std::true_type>, HookNames {};

#define ETUDE_DETECT(name, ...)                                          \
  template <class T, class... Arguments>                                 \
  concept Takes_##name = requires(T& callback, Arguments... arguments) { \
    { callback.name(arguments...) } -> std::same_as<void>;               \
  };                                                                     \
  template <class T>                                                     \
  concept Names_##name =                                                 \
      Takes_##name<T, __VA_ARGS__> || requires { &T::name; } || !requires { &WithHookNames<T>::name; };
ETUDE_FOR_EACH_HOOK(ETUDE_DETECT)
#undef ETUDE_DETECT

#define ETUDE_NAMES(name, ...) || Names_##name<T>
template <class T>
inline constexpr bool names_a_hook = false ETUDE_FOR_EACH_HOOK(ETUDE_NAMES);
#undef ETUDE_NAMES

template <class... Arguments>
class Hook {
 public:
  void add(std::function<void(Arguments...)> listener) { listeners_.push_back(std::move(listener)); }
  bool empty() const { return listeners_.empty(); }
  void operator()(Arguments... arguments) const {
    for (const auto& listener : listeners_) {
      listener(arguments...);
    }
  }

 private:
  std::vector<std::function<void(Arguments...)>> listeners_;
};

struct Hooks {
#define ETUDE_MEMBER(name, ...) Hook<__VA_ARGS__> name;
  ETUDE_FOR_EACH_HOOK(ETUDE_MEMBER)
#undef ETUDE_MEMBER
  /// `on_epoch_begin` again, for a run that resumes within an epoch. A callback with state is not called again, since
  /// the checkpoint restores its state.
  Hook<Run&> on_epoch_resume;
  /// The same for an update and a validation that a cancelled run had begun.
  Hook<Run&> on_update_resume;
  Hook<Run&> on_validation_resume;

  /// The callback must outlive these hooks.
  template <class T>
  void add([[maybe_unused]] T& callback) {
#define ETUDE_ADD(name, ...)                                                                                 \
  if constexpr (Takes_##name<T, __VA_ARGS__>) {                                                              \
    name.add([&callback](auto&... arguments) { callback.name(arguments...); });                              \
  } else {                                                                                                   \
    static_assert(!Names_##name<T>, "etude: a callback's " #name " must be public and declared `void " #name \
                                    "(" #__VA_ARGS__ ")`; to stop a run, call Run::request_stop()");         \
  }
    ETUDE_FOR_EACH_HOOK(ETUDE_ADD)
#undef ETUDE_ADD
    if constexpr (Takes_on_epoch_begin<T, Run&> && !Stateful<T>) {
      on_epoch_resume.add([&callback](Run& run) { callback.on_epoch_begin(run); });
    }
    if constexpr (Takes_on_update_begin<T, Run&> && !Stateful<T>) {
      on_update_resume.add([&callback](Run& run) { callback.on_update_begin(run); });
    }
    if constexpr (Takes_on_validation_begin<T, Run&> && !Stateful<T>) {
      on_validation_resume.add([&callback](Run& run) { callback.on_validation_begin(run); });
    }
  }
};
// NOLINTEND(bugprone-macro-parentheses,readability-simplify-boolean-expr)

#undef ETUDE_FOR_EACH_HOOK

}  // namespace etude::detail
