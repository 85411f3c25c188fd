// Erases the types of a trainer's model, optimizer, scheduler and policies, so that the loop is compiled only once.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <tuple>
#include <vector>

#include "etude/loop/bind/model_calls.hpp"
#include "etude/loop/bind/slots.hpp"

namespace etude::detail {

// Only a program with a checkpoint policy calls this, so no other program compiles the code that saves and resumes.
struct CheckpointConnector;
StateAccess state_access_of(CheckpointConnector& connector);

// Likewise, only a program that gives `fit` validation data compiles the code that validates.
class Validator;
bool run_validation(Validator& validator, bool scheduled, bool may_stop);
std::optional<Metrics> run_validation_aside(Validator& validator, const WeightReader& read, WeightsSource source);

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
struct StatefulPart {
  std::string name;
  std::function<State()> save;
  std::function<void(const State&)> load;
};

/// Refers to a trainer's members, for the length of one call.
struct Components {
  using MakeStrategy = std::function<std::unique_ptr<Strategy>(const ModuleView&)>;

  ModuleView module;
  AnyOptimizer optimizer;
  AnyScheduler scheduler;
  World world{at::kCPU};
  /// Each is empty where no policy gives it, and the last two where `fit` has no validation data.
  MakeStrategy make_strategy{};
  MakeStrategy make_validation_strategy{};
  std::function<std::unique_ptr<Checkpointer>(Run&, CheckpointConnector&)> make_checkpointer{};
  decltype(&run_validation) validate = nullptr;
  decltype(&run_validation_aside) validate_aside = nullptr;
  Precision precision{};
  Hooks hooks{};
  std::vector<StatefulPart> stateful{};
  std::function<void(std::int64_t)> set_num_updates{};
  /// For the run's plan. A resume may change what the kernel policy says of itself.
  std::string model_name{};
  std::vector<std::string> policy_names{};
  std::function<std::string()> kernels_name = [] { return ""; };
  std::function<std::map<std::string, std::int64_t>()> fused_operators{};
  /// The names of the modules that run an exported graph. The root's name is empty.
  std::vector<std::string> exported_parts{};
  /// The caller's means to cancel the call.
  std::stop_token stop{};
};

template <class M>
std::vector<std::string> exported_parts_of(const M& model) {
  if constexpr (is_with_loss<M>) {
    return exported_parts_of(model.module);
  } else if constexpr (requires { bool(model->has_graph("model")); }) {
    return {""};
  } else {
    std::vector<std::string> parts;
    for (const auto& [name, type] : ModuleView(model).module_types()) {
      if (type == "ExportedModule") {
        parts.push_back(name);
      }
    }
    return parts;
  }
}

/// A second part of the same name is "<name> 2".
template <class T>
void add_stateful(std::vector<StatefulPart>& parts, const std::string& name, T& part) {
  check_stateful<T>();
  if constexpr (Stateful<T>) {
    std::string unique = name;
    for (int n = 2; std::ranges::find(parts, unique, &StatefulPart::name) != parts.end(); ++n) {
      unique = concat(name, " ", n);
    }
    parts.push_back(
        {unique, [&part] { return part.save_state(); }, [&part](const State& state) { part.load_state(state); }});
  }
}

template <class T>
std::string description_of(T& policy) {
  if constexpr (requires { std::string(policy.description()); }) {
    return std::string(policy.description());
  } else {
    return name_of_type<T>();
  }
}

template <class T>
void add_policy(Components& all, T& policy) {
  if constexpr (ParallelPolicy<T>) {
    all.world = policy.world();
    all.make_strategy = [&policy](const ModuleView& module) { return policy.make_strategy(module); };
    if constexpr (requires { policy.make_validation_strategy(all.module); }) {
      all.make_validation_strategy = [&policy](const ModuleView& module) {
        return policy.make_validation_strategy(module);
      };
    }
  } else if constexpr (PrecisionPolicy<T>) {
    all.precision = {.start = [&policy](at::Device device) { policy.start(device); },
                     .forward =
                         [&policy](at::Device device, Step step) {
                           [[maybe_unused]] const auto guard = policy.autocast(device);
                           return step();
                         },
                     .loss_scale = [&policy]() -> at::Tensor { return policy.loss_scale(); },
                     .update_scale = [&policy](const at::Tensor& overflow) { policy.update_scale(overflow); },
                     .min_loss_scale = policy.min_loss_scale()};
  } else if constexpr (SavingPolicy<T>) {
    all.make_checkpointer = [&policy](Run& run, CheckpointConnector& connector) {
      return policy.make_checkpointer(run, state_access_of(connector));
    };
  }
  if constexpr (ParallelPolicy<T> || PrecisionPolicy<T> || SavingPolicy<T>) {
    all.policy_names.push_back(description_of(policy));
  } else if constexpr (KernelChoicePolicy<T>) {
    all.kernels_name = [&policy] { return description_of(policy); };
  }
  add_stateful(all.stateful, PrecisionPolicy<T> ? "precision" : name_of_type<T>(), policy);
  all.hooks.add(policy);
}

/// Call after the precision policy has been added, so that autocast's guard is inside the kernel policy's guard.
template <class T>
void add_kernel_scope(Precision& precision, T& policy) {
  if constexpr (KernelChoicePolicy<T>) {
    precision.forward = [&policy, inner = std::move(precision.forward)](at::Device device, Step step) {
      [[maybe_unused]] const auto guard = policy.scope(device);
      return inner(device, step);
    };
  }
}

template <class M, class O, class S, class... Policies>
Components components_of(M& model, O& optimizer, S& scheduler, std::tuple<Policies...>& policies) {
  Components all{.module = view_of(model),
                 .optimizer = AnyOptimizer(std::ref(optimizer)),
                 .scheduler = AnyScheduler(std::ref(scheduler)),
                 .set_num_updates = update_counter_of(model),
                 .model_name = class_name_of(model),
                 .fused_operators = [&model] { return fused_operators_of(model); },
                 .exported_parts = exported_parts_of(model)};
  if constexpr (count_in<ParallelCategory, Policies...> == 0) {
    all.world = World();
  }
  add_stateful(all.stateful, "scheduler", scheduler);
  std::apply([&](Policies&... each) { (add_policy<Bare<Policies>>(all, each), ...); }, policies);
  std::apply([&](Policies&... each) { (add_kernel_scope<Bare<Policies>>(all.precision, each), ...); }, policies);
  return all;
}

struct DataSource;
Summary fit(Components& components, const DataSource& train, const std::vector<DataSource>& valid,
            const FitOptions& options);
std::optional<Report> validate(Components components, const std::vector<DataSource>& valid);

}  // namespace etude::detail
