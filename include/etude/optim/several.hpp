// Several optimizers in one run, each with its own parameters and its own scheduler.
#pragma once

#include <algorithm>
#include <vector>

#include "etude/core/optimizer.hpp"
#include "etude/core/scheduler.hpp"

namespace etude {

/// An optimizer, and the parameters that it trains.
struct OptimizerFor {
  /// Names as in a ParamGroup. A parameter goes to the first optimizer that names it; "*" takes the rest.
  std::vector<std::string> match;
  /// What trains them.
  AnyOptimizer optimizer;
};

/// An update steps the one that the model's `optim_idx` names, and drops the other parameters' gradients.
class Optimizers {
 public:
  /// From the optimizers, in order.
  template <std::same_as<OptimizerFor>... Parts>
  explicit Optimizers(OptimizerFor first, Parts... more) {
    parts_.push_back(std::move(first));
    (parts_.push_back(std::move(more)), ...);
  }

  /// From a list of them. Throws InputError if it is empty.
  explicit Optimizers(std::vector<OptimizerFor> parts);
  /// Deals the parameters out. Throws InputError for a name that takes none, and for a parameter that none takes.
  void bind(const NamedTensors& parameters);

  /// The first optimizer's groups, then the second's, and so on.
  std::vector<double> base_rates() const;

  /// Steps each that has a gradient.
  void step(const OptimizerStep& step);
  /// Whether all of them can be sharded.
  bool elementwise() const;
  /// For the trainer alone.
  std::vector<AnyOptimizer*> members(detail::Internal /*key*/);

  /// For the trainer alone.
  std::span<const std::size_t> owners(detail::Internal /*key*/) const { return owners_; }

  /// A tensor that is named after a parameter keeps its name, by which it is sharded. Any other gets "<part>:" before
  /// it.
  State save_state() const;
  /// Takes back what `save_state` gave.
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

  /// From a list of them. Throws InputError if it is empty.
  explicit Schedulers(std::vector<AnyScheduler> parts);

  /// The first one's cadence. The trainer asks each member.
  Cadence cadence() const { return parts_.front().cadence(); }
  /// The first one's rate.
  double rate(double base, std::int64_t step) const { return parts_.front().rate(base, step); }

  /// For the trainer alone.
  std::vector<AnyScheduler*> members(detail::Internal /*key*/);
  /// All their states, for a checkpoint.
  State save_state() const;
  /// Takes back what `save_state` gave.
  void load_state(const State& all);

 private:
  std::vector<AnyScheduler> parts_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/several_impl.hpp"
#endif
