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

// Each hook: its name and its argument.
#define ETUDE_FOR_EACH_HOOK(X)                 \
  X(on_fit_begin, Run&)                        \
  X(on_fit_end, Run&)                          \
  X(on_epoch_begin, Run&)                      \
  X(on_epoch_end, Run&)                        \
  X(on_update_begin, Run&)                     \
  X(on_update_end, Run&)                       \
  X(on_validation_begin, Run&)                 \
  X(on_validation_end, Run&)                   \
  X(on_fit_failure, const std::exception_ptr&) \
  X(on_report, const Report&)                  \
  X(on_notice, const Notice&)

// A callback may have had a member of one of these names before they were hooks, so another signature is no error.
#define ETUDE_FOR_EACH_LENIENT_HOOK(X) \
  X(on_plan, const RunPlan&)           \
  X(on_progress, const TaskProgress&)  \
  X(on_summary, const Summary&)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names and types
#define ETUDE_DECLARE(name, Argument) int name;
struct HookNames {
  ETUDE_FOR_EACH_HOOK(ETUDE_DECLARE)
  int on_before_optimizer_step;
};
#undef ETUDE_DECLARE

// A name that T also has is ambiguous in this class, whatever T's signature, overloads or access.
template <class T>
struct WithHookNames : std::conditional_t<std::is_class_v<T> && !std::is_final_v<T>, T, std::true_type>, HookNames {};

#define ETUDE_DETECT(name, Argument)                                \
  template <class T>                                                \
  concept Calls_##name = requires(T& callback, Argument argument) { \
    { callback.name(argument) } -> std::same_as<void>;              \
  };                                                                \
  template <class T>                                                \
  concept Names_##name = Calls_##name<T> || requires { &T::name; } || !requires { &WithHookNames<T>::name; };
ETUDE_FOR_EACH_HOOK(ETUDE_DETECT)
#undef ETUDE_DETECT

#define ETUDE_DETECT(name, Argument)                                \
  template <class T>                                                \
  concept Names_##name = requires(T& callback, Argument argument) { \
    { callback.name(argument) } -> std::same_as<void>;              \
  };
ETUDE_FOR_EACH_LENIENT_HOOK(ETUDE_DETECT)
#undef ETUDE_DETECT

// The one hook with two arguments.
template <class T>
concept CallsBeforeStep = requires(T& callback, Run& run, const Gradients& gradients) {
  { callback.on_before_optimizer_step(run, gradients) } -> std::same_as<void>;
};
template <class T>
concept NamesBeforeStep = CallsBeforeStep<T> || requires { &T::on_before_optimizer_step; } ||
                          !requires { &WithHookNames<T>::on_before_optimizer_step; };

#define ETUDE_NAMES(name, Argument) \
  +int {                            \
    Names_##name<T>                 \
  }
template <class T>
inline constexpr bool names_a_hook =
    (0 ETUDE_FOR_EACH_HOOK(ETUDE_NAMES) ETUDE_FOR_EACH_LENIENT_HOOK(ETUDE_NAMES)) > 0 || NamesBeforeStep<T>;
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
#define ETUDE_MEMBER(name, Argument) Hook<Argument> name;
  ETUDE_FOR_EACH_HOOK(ETUDE_MEMBER)
  ETUDE_FOR_EACH_LENIENT_HOOK(ETUDE_MEMBER)
#undef ETUDE_MEMBER
  /// `on_epoch_begin` again, for a run that resumes within an epoch. A callback with state has that back instead.
  Hook<Run&> on_epoch_resume;
  Hook<Run&, const Gradients&> on_before_optimizer_step;

  /// The callback must outlive this.
  template <class T>
  void add([[maybe_unused]] T& callback) {
#define ETUDE_ADD(name, Argument)                                                                            \
  if constexpr (Calls_##name<T>) {                                                                           \
    name.add([&callback](Argument argument) { callback.name(argument); });                                   \
  } else {                                                                                                   \
    static_assert(!Names_##name<T>, "etude: a callback's " #name " must be public and declared `void " #name \
                                    "(" #Argument ")`; to stop a run, call Run::request_stop()");            \
  }
    ETUDE_FOR_EACH_HOOK(ETUDE_ADD)
#undef ETUDE_ADD
#define ETUDE_ADD(name, Argument)                                          \
  if constexpr (Names_##name<T>) {                                         \
    name.add([&callback](Argument argument) { callback.name(argument); }); \
  }
    ETUDE_FOR_EACH_LENIENT_HOOK(ETUDE_ADD)
#undef ETUDE_ADD
    if constexpr (CallsBeforeStep<T>) {
      on_before_optimizer_step.add(
          [&callback](Run& run, const Gradients& gradients) { callback.on_before_optimizer_step(run, gradients); });
    } else {
      static_assert(!NamesBeforeStep<T>,
                    "etude: a callback's on_before_optimizer_step must be public and declared `void "
                    "on_before_optimizer_step(Run&, const Gradients&)`");
    }
    if constexpr (Calls_on_epoch_begin<T> && !Stateful<T>) {
      on_epoch_resume.add([&callback](Run& run) { callback.on_epoch_begin(run); });
    }
  }
};
// NOLINTEND(bugprone-macro-parentheses)

#undef ETUDE_FOR_EACH_HOOK
#undef ETUDE_FOR_EACH_LENIENT_HOOK

}  // namespace etude::detail
