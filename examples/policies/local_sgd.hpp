// A parallel policy of one's own: local SGD (Stich, 2019). Each rank steps on its own batches, and the ranks average
// their weights only every few updates, so they send a fraction of what DdpPolicy does.
#pragma once

#include <cstdint>
#include <etude/core/policy.hpp>
#include <memory>
#include <span>
#include <utility>

namespace example {

/// One call to `fit`. The base class accumulates the gradients, and sums the batches' weights and losses over the
/// ranks, so all ranks skip the same updates.
class LocalSgdStrategy : public etude::Strategy {
 public:
  LocalSgdStrategy(const etude::ModuleView& module, const etude::World& world, std::int64_t period)
      : Strategy(module, world), period_(period) {}

  etude::StrategyTraits traits() const override {
    return {.description = c10::str("local SGD, which averages the weights every ", period_, " updates")};
  }

  /// The ranks' gradients differ, but they have to clip and skip alike.
  torch::Tensor all_reduce_norms(torch::Tensor norms, double /*p*/) override {
    norms = norms.nan_to_num(INFINITY, INFINITY);  // a maximum could lose a NaN
    communicator().all_reduce(norms, etude::Communicator::Op::max);
    return norms;
  }

  void after_step() override {
    if (++local_steps_ == period_) {
      average_weights();
    }
  }

  /// Each rank has its own moving average of the weights. Rank 0's counts, as it does in a checkpoint.
  void all_gather_weights() override {
    for (const auto& [name, weight] : weights()) {
      communicator().broadcast(weight.detach(), 0);
    }
  }

  /// A validation, a checkpoint and the caller each get one model.
  void synchronize(int lead_rank) override {
    if (local_steps_ > 0) {
      average_weights();
    }
    Strategy::synchronize(lead_rank);
  }

 protected:
  /// Nothing is sent. The trainer divides by the weight of all ranks' batches, so after this the mean of the ranks'
  /// gradients is that of the joined batch, however uneven the batches are.
  void all_reduce_gradients(std::span<const torch::Tensor> gradients, const etude::AccumulationWindow& /*own*/,
                            const etude::AccumulationWindow& /*all*/) override {
    for (const torch::Tensor& gradient : gradients) {
      if (gradient.defined()) {
        gradient.mul_(communicator().size());
      }
    }
  }

 private:
  void average_weights() {
    const torch::NoGradGuard no_grad;
    for (const auto& [name, weight] : weights()) {
      if (weight.requires_grad()) {
        communicator().all_reduce(weight);
        weight.div_(communicator().size());
      }
    }
    local_steps_ = 0;
  }

  std::int64_t period_;
  std::int64_t local_steps_ = 0;
};

/// With a period of 1 and SGD, this is DdpPolicy. A checkpoint has only rank 0's optimizer state, so a run resumes
/// exactly only if its optimizer keeps none, and if it was saved at a multiple of the period.
class LocalSgdPolicy {
 public:
  using category = etude::ParallelCategory;

  LocalSgdPolicy(etude::World world, std::int64_t period) : world_(std::move(world)), period_(period) {
    if (period < 1) {
      throw etude::InputError(c10::str("local SGD's period is ", period, ", but it must be at least 1"));
    }
  }

  const etude::World& world() const { return world_; }

  std::unique_ptr<etude::Strategy> make_strategy(const etude::ModuleView& module) const {
    return std::make_unique<LocalSgdStrategy>(module, world_, period_);
  }

 private:
  etude::World world_;
  std::int64_t period_;
};

}  // namespace example
