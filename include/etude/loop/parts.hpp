// Turns a trainer's template arguments into plain values, so that the loop is compiled only once.
#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "etude/loop/slots.hpp"

namespace etude::detail {

class RunRecord;

/// Runs the model on one batch.
using Step = c10::function_ref<StepOutput()>;

/// A precision policy. The defaults are fp32.
struct Precision {
  std::function<void(at::Device)> start = [](at::Device) {};
  std::function<StepOutput(at::Device, Step)> forward = [](at::Device, Step step) { return step(); };
  std::function<at::Tensor()> loss_scale = [] { return at::Tensor(); };
  std::function<void(const at::Tensor&)> update_scale{};
  double min_loss_scale = 1;
};

/// A scheduler, policy or callback that has state.
struct Extra {
  std::string name;
  std::function<State()> save;
  std::function<void(const State&)> load;
};

/// Refers to a trainer's members, for the length of one call.
struct Parts {
  ModuleView module;
  AnyOptimizer optimizer;
  AnyScheduler scheduler;
  World world{at::kCPU};
  std::function<std::unique_ptr<Engine>(const ModuleView&)> make_engine{};
  std::function<std::unique_ptr<Engine>(const ModuleView&)> make_validation_engine{};
  Precision precision{};
  std::function<std::unique_ptr<Checkpointer>(RunRecord&)> make_checkpointer{};
  Hooks hooks{};
  std::vector<Extra> extras{};
  std::function<void(std::int64_t)> set_num_updates{};
};

/// A second part of the same name is "<name> 2".
template <class T>
void add_extra(Parts& parts, const std::string& name, T& part) {
  check_stateful<T>();
  if constexpr (Stateful<T>) {
    std::string unique = name;
    for (int n = 2; std::ranges::find(parts.extras, unique, &Extra::name) != parts.extras.end(); ++n) {
      unique = concat(name, " ", n);
    }
    parts.extras.push_back(
        {unique, [&part] { return part.save_state(); }, [&part](const State& state) { part.load_state(state); }});
  }
}

template <class T>
void add_policy(Parts& parts, T& policy) {
  if constexpr (ParallelPolicy<T>) {
    parts.world = policy.world();
    parts.make_engine = [&policy](const ModuleView& module) { return policy.make_engine(module); };
    if constexpr (requires { policy.make_validation_engine(parts.module); }) {
      parts.make_validation_engine = [&policy](const ModuleView& module) {
        return policy.make_validation_engine(module);
      };
    }
  } else if constexpr (PrecisionPolicy<T>) {
    parts.precision = {.start = [&policy](at::Device device) { policy.start(device); },
                       .forward =
                           [&policy](at::Device device, Step step) {
                             [[maybe_unused]] const auto guard = policy.autocast(device);
                             return step();
                           },
                       .loss_scale = [&policy]() -> at::Tensor { return policy.loss_scale(); },
                       .update_scale = [&policy](const at::Tensor& overflow) { policy.update_scale(overflow); },
                       .min_loss_scale = policy.min_loss_scale()};
  } else if constexpr (SavingPolicy<T>) {
    parts.make_checkpointer = [&policy](auto& run) { return policy.make_checkpointer(run, run.state_access()); };
  }
  add_extra(parts, PrecisionPolicy<T> ? "precision" : name_of_type<T>(), policy);
  parts.hooks.add(policy);
}

template <class M, class O, class S, class... Policies>
Parts parts_of(M& model, O& optimizer, S& scheduler, std::tuple<Policies...>& policies) {
  Parts parts{.module = view_of(model),
              .optimizer = AnyOptimizer(std::ref(optimizer)),
              .scheduler = AnyScheduler(std::ref(scheduler)),
              .set_num_updates = update_counter_of(model)};
  if constexpr (count_in<ParallelCategory, Policies...> == 0) {
    parts.world = World();
    parts.make_engine = [device = parts.world.device()](const ModuleView& module) {
      return std::make_unique<Engine>(module, device);
    };
  }
  add_extra(parts, "scheduler", scheduler);
  std::apply([&](Policies&... each) { (add_policy<Bare<Policies>>(parts, each), ...); }, policies);
  return parts;
}

}  // namespace etude::detail
