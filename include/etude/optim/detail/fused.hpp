// What the fused optimizers share: per-parameter state, and the lists that their kernels take.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/core/optimizer.hpp"
#include "etude/optim/groups.hpp"

namespace etude::detail {

inline void require_non_negative(const std::string& name, double value) {
  require_option(std::isfinite(value) && value >= 0, name, value, "0 or more");
}

inline void require_share(const std::string& name, double value) {
  require_option(value >= 0 && value < 1, name, value, "at least 0 and below 1");
}

/// The settings that differ by group. Group 0 is the default one.
struct GroupSettings {
  GroupSettings(double lr, double weight_decay, const std::vector<ParamGroup>& groups);

  /// Each parameter's group. A pattern that takes no parameter is a mistake, and is refused.
  std::vector<std::size_t> assign(const NamedTensors& parameters, const TiedNames& tied) const;

  std::vector<double> rates;
  std::vector<double> decays;
  std::vector<std::vector<std::string>> patterns{};
};

/// The used parameters of one group and dtype: the arguments of one kernel call.
struct FusedList {
  std::size_t group = 0;
  std::vector<std::size_t> indices{};
  std::vector<at::Tensor> weights{};
  std::vector<at::Tensor> grads{};
  std::vector<at::Tensor> steps{};
  std::vector<std::vector<at::Tensor>> slots{};  // by slot, then by parameter
};

/// An unused parameter must stay out of the lists, since even a zero gradient would decay it and move its moments.
/// So each parameter counts its own steps, and the lists are rebuilt whenever the set of used parameters changes.
class FusedOptimizer {
 public:
  /// Starts afresh on these parameters. State is allocated when a parameter first has a gradient.
  void bind(const NamedTensors& parameters, const TiedNames& tied = {});

  /// Each group's learning rate, the default group first.
  std::vector<double> base_rates() const { return groups_.rates; }

  static bool elementwise() { return true; }

  std::vector<GroupInfo> groups(Internal key) const;

  /// For each parameter that has been used, the tensors `<name>/step` and `<name>/<slot>`.
  State save_state() const;

  /// Restores the state that `save_state` gave. Call `bind` first.
  void load_state(const State& state);

 protected:
  FusedOptimizer(std::string kind, GroupSettings groups, std::vector<std::string> slot_names);

  /// For a momentum that was 0 in the options, and that a scheduler is going to set.
  void add_momentum_buffer();

  /// Counts the step, unless it is skipped, and calls `kernel(list, rate, weight_decay)` for each list.
  template <class Kernel>
  void run(const OptimizerStep& step, const Kernel& kernel) {
    const torch::NoGradGuard no_grad;
    if (!std::ranges::equal(used_, step.grads, {}, {}, &at::Tensor::defined)) {
      rebuild(step.grads);
    }
    steps_.addcmul_(used_mask_, 1 - step.skip);
    for (FusedList& list : lists_) {
      for (const std::size_t index : list.indices) {
        list.grads.push_back(step.grads[index]);
      }
      kernel(list, step.rates[list.group], groups_.decays[list.group]);
      list.grads.clear();
    }
  }

 private:
  std::string key(std::size_t index, const std::string& slot) const { return parameters_[index].first + "/" + slot; }
  at::Tensor step_of(std::size_t index) const { return steps_[static_cast<std::int64_t>(index)]; }

  void allocate(std::size_t index);
  FusedList& list_for(std::size_t index);
  void rebuild(std::span<const at::Tensor> grads);

  std::string kind_;  // optimizers of one kind can take each other's state
  GroupSettings groups_;
  std::vector<std::string> slot_names_;
  NamedTensors parameters_;
  std::vector<std::size_t> group_of_;
  std::vector<std::vector<at::Tensor>> slots_;  // by parameter, then by slot
  at::Tensor steps_;                            // one vector, so that one kernel counts for all
  std::vector<bool> used_;
  at::Tensor used_mask_;
  std::vector<FusedList> lists_;
};

}  // namespace etude::detail

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/fused_impl.hpp"
#endif
