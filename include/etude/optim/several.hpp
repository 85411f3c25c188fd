// Several optimizers in one run, each with its own parameters and its own scheduler.
#pragma once

#include <vector>

#include "etude/core/optimizer.hpp"
#include "etude/core/scheduler.hpp"

namespace etude {

/// An optimizer, and the parameters that it trains.
struct OptimizerFor {
  /// Names as in a ParamGroup. A parameter goes to the first optimizer that names it; "*" takes the rest.
  std::vector<std::string> match;
  /// The optimizer that trains these parameters.
  AnyOptimizer optimizer;
};

/// An update steps the optimizer that the model's `optim_idx` names, and drops the other parameters' gradients.
class Optimizers {
 public:
  /// From the optimizers, in order.
  template <std::same_as<OptimizerFor>... Parts>
  explicit Optimizers(OptimizerFor first, Parts... more) {
    parts_.push_back(std::move(first));
    (parts_.push_back(std::move(more)), ...);
  }

  /// From a list. Throws InputError if the list is empty.
  explicit Optimizers(std::vector<OptimizerFor> parts);
  /// Gives each optimizer its parameters. Throws InputError for a name that matches no parameter, and for a trainable
  /// parameter that no optimizer matches.
  void bind(const NamedTensors& parameters, const TiedNames& tied = {});

  /// The first optimizer's groups, then the second's, and so on.
  std::vector<double> base_rates() const;

  /// Steps each optimizer that has a gradient.
  void step(const OptimizerStep& step);
  /// Whether all the optimizers can be sharded.
  bool elementwise() const;
  /// For the trainer alone.
  std::vector<AnyOptimizer*> members(detail::Internal /*key*/);

  /// For the trainer alone.
  std::span<const std::size_t> owners(detail::Internal /*key*/) const { return owners_; }

  /// A tensor that is named after a parameter keeps its name, by which it is sharded. Any other tensor's name gets the
  /// prefix "<part>:".
  State save_state() const;
  /// Restores the state that `save_state` gave.
  void load_state(const State& all);

 private:
  std::optional<std::size_t> owner_of(const std::string& key) const;

  std::vector<OptimizerFor> parts_;
  std::vector<std::string> names_;
  std::vector<std::size_t> owners_;
  std::vector<std::size_t> groups_;  // how many each part has
};

/// One scheduler for each of an `Optimizers`. Each counts its own optimizer's updates.
class Schedulers {
 public:
  /// From one scheduler for each optimizer, in their order.
  template <Scheduler... Parts>
    requires(sizeof...(Parts) > 1)
  explicit Schedulers(Parts... parts) {
    (parts_.emplace_back(std::move(parts)), ...);
  }

  /// From a list. Throws InputError if the list is empty.
  explicit Schedulers(std::vector<AnyScheduler> parts);

  /// The first scheduler's cadence. The trainer asks each member.
  Cadence cadence() const { return parts_.front().cadence(); }
  /// The first scheduler's rate.
  double rate(double base, std::int64_t step) const { return parts_.front().rate(base, step); }

  /// The schedulers, in the order of their optimizers.
  std::vector<AnyScheduler*> members();
  /// All the schedulers' states, for a checkpoint.
  State save_state() const;
  /// Restores the state that `save_state` gave.
  void load_state(const State& all);

 private:
  std::vector<AnyScheduler> parts_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/several_impl.hpp"
#endif
