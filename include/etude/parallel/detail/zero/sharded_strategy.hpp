// The one strategy behind DdpPolicy, DeepSpeedLikePolicy and FsdpPolicy.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/checksum.hpp"
#include "etude/core/detail/gradient_mask.hpp"
#include "etude/core/detail/tensor_memory.hpp"
#include "etude/parallel/detail/comm/c10d_backend.hpp"
#include "etude/parallel/detail/zero/estimate.hpp"
#include "etude/parallel/detail/zero/param_gatherer.hpp"
#include "etude/parallel/detail/zero/reducer.hpp"
#include "etude/policy/detail/module_sync.hpp"
#include "etude/policy/detail/rank_checks.hpp"
#include "etude/policy/detail/window_report.hpp"
#include "etude/policy/strategy.hpp"

namespace etude::detail {

/// The ranks form groups of `shards`. Within a group each holds a part of the state; the groups are replicas.
/// A template only so that a program on one device does not compile it: g++ optimises every override that it can see.
template <class = void>
class ShardedStrategy final : public Strategy {
 public:
  ShardedStrategy(ModuleView module, const World& world, const Sharding& sharding)
      : Strategy(std::move(module), world, LeaveInPlace{}),
        world_(communicator().world()),
        backend_(c10d_backend_of(world_)),
        sharding_(sharding),
        home_(sharding.stage == 3 && !weights().empty() ? weights().front().second.device() : world_.device()),
        stepped_(weights()),
        slices_(stepped_.size()),
        grads_(stepped_.size()) {
    if (sharding.flattens() && !sharding.forward_only) {
      NamedTensors tensors = weights();
      std::ranges::copy(this->module().buffers(), std::back_inserter(tensors));
      require_own_memory(tensors, "flattening them for this parallel policy");
    }
    const int shards = sharding.shards(world_.size());
    const std::vector<UnitPlan> plans = plan_units(this->module(), sharding, shards);
    require_same_on_all_ranks(communicator(), facts_of(plans));
    description_ = sharding.flattens() ? describe(estimate(this->module(), sharding, world_.size()), sharding) : "";
    if (backend_ != nullptr) {
      all_ = backend_->group(1, world_.size());
      shards_ = backend_->group(1, shards);
      replicas_ = backend_->group(shards, world_.size() / shards);
    }
    broadcast_tensors(weights(), 0, world_);
    try {
      build(plans);
      Strategy::synchronize(0);
    } catch (...) {
      hand_back();
      throw;
    }
    if (backend_ != nullptr) {
      backend_->set_service([this](const std::vector<std::string>& requests) { serve(requests); });
    }
  }

  ~ShardedStrategy() override { hand_back(); }

  StrategyTraits traits() const override {
    return {.flat = sharding_.flattens(),
            .shards = shards_.size(),
            .autocast = sharding_.working_dtype != at::kFloat ? std::optional(sharding_.working_dtype) : std::nullopt,
            .stop_with_shortest = sharding_.uneven == Uneven::stop_with_shortest,
            .weights_move = sharding_.stage == 3,
            .description = description_,
            .equal_weights = true,
            .share_buffers_each_update = sharding_.share_buffers_each_update};
  }

  const NamedTensors& parameters() const override { return stepped_; }
  std::optional<FlatSlice> slice(std::size_t index) const override { return slices_[index]; }

  void all_gather_weights() override {
    gatherer_->release_all();
    for (FlatParam& unit : units_) {
      unit.outdate();
      if (!unit.plan().on_demand) {
        unit.start_gather();
      }
    }
    std::ranges::for_each(units_, &FlatParam::await);
  }

  void backward(const BackwardPass& pass) override {
    gatherer_->set_backward(true);
    // The reducer masks the gradients of its units. A parameter that a callback has unfrozen is in no unit.
    accumulate_if(pass.keep, weights(), [&] { reducer_->backward(pass.loss, pass.factor, pass.keep, pass.last); });
    gatherer_->set_backward(false);
    gatherer_->release_all();
  }

  AccumulationWindow all_reduce(const AccumulationWindow& own) override {
    gatherer_->set_backward(false);
    gatherer_->release_all();
    reducer_->launch_until(reducer_->units().size());
    const std::vector<nlohmann::json> all = communicator().all_gather_object(report_of(own), Topic::window);
    AccumulationWindow window = all_reduce_window(own, all, world_);
    if (window.cancelled.empty() && window.weight.defined()) {
      complete(used_by_any(all, weights().size()));
    }
    if (const auto order = all.front().find("order"); order != all.front().end()) {
      reducer_->set_order(*order);
      ordered_ = true;
    }
    reducer_->reset();
    return window;
  }

  std::span<const at::Tensor> gradients() override { return grads_; }

  at::Tensor all_reduce_norms(at::Tensor norms, double p) override {
    norms = norms.to(world_.device());
    if (shards_.size() == 1) {
      return norms;
    }
    // A maximum might pass over a NaN.
    norms = std::isinf(p) ? norms.nan_to_num(INFINITY, INFINITY) : norms.pow(p);
    shards_.wait(shards_.all_reduce(norms, std::isinf(p) ? c10d::ReduceOp::MAX : c10d::ReduceOp::SUM));
    return std::isinf(p) ? norms : norms.pow(1 / p);
  }

  void zero_grad() override {
    Strategy::zero_grad();
    for (std::size_t i = 0; i < grads_.size(); ++i) {
      stepped_[i].second.mutable_grad().reset();
      grads_[i].reset();
    }
  }

  nlohmann::json begun_collectives() const override {
    const auto begun = static_cast<std::int64_t>(sharding_.stage < 2 && reducer_ ? reducer_->launches() : 0);
    return {backend_ != nullptr ? backend_->transfers().collectives - begun : 0, begun};
  }

  void catch_up(const std::vector<nlohmann::json>& begun) override {
    for (const nlohmann::json& other : begun) {
      if (other.is_null() || other.at(0) != begun_collectives().at(0)) {
        backend_->abandon("the ranks were left out of step");
      }
    }
    for (const nlohmann::json& other : begun) {
      if (reducer_) {
        reducer_->launch_until(other.at(1));
      }
    }
  }

  void finish() override {
    if (!reducer_) {
      return;
    }
    reducer_->reset();
    zero_grad();
    remove_hooks();
    for (; !units_.empty(); units_.pop_front()) {
      units_.front().finish();
    }
    move_rest(home_);
  }

 private:
  static constexpr char kWanted = 1;
  static constexpr char kReady = 2;

  Facts facts_of(const std::vector<UnitPlan>& plans) const {
    Facts facts = sharding_.facts();
    Checksum layout;
    for (const UnitPlan& plan : plans) {
      for (const std::size_t index : plan.indices) {
        layout.add(concat(weights()[index].first, plan.length, plan.on_demand));
      }
    }
    facts["the order and grouping of the parameters"] = layout.text();
    return facts;
  }

  void build(const std::vector<UnitPlan>& plans) {
    const at::Device device = world_.device();
    if (!sharding_.flattens()) {
      ModuleView(module()).to(device);
    }
    std::vector<GradBucket> grads;
    for (const UnitPlan& plan : plans) {
      if (sharding_.flattens()) {
        const FlatParam& unit = units_.emplace_back(plan, weights(), sharding_, shards_, device, home_);
        for (std::size_t member = 0; member < plan.indices.size(); ++member) {
          std::tie(stepped_[plan.indices[member]].second, slices_[plan.indices[member]]) = unit.piece(member);
        }
        return_freed_pages();
      }
      if (plan.trainable) {
        grads.emplace_back(plan, weights(), sharding_, shards_, replicas_, device);
      }
    }
    move_rest(device);
    const std::function<void()> request = [this] { this->request(); };
    reducer_.emplace(std::move(grads), weights(), sharding_.overlap, sharding_.stage >= 2 ? request : nullptr);
    gatherer_.emplace(units_, weights(), sharding_.prefetch, request);
  }

  /// Moves the buffers, and the parameters that are in no unit.
  void move_rest(at::Device device) const {
    for (const NamedTensors& tensors : {module().parameters(), module().buffers()}) {
      for (const auto& [name, tensor] : tensors) {
        if (tensor.device() != device) {
          tensor.set_data(tensor.detach().to(device));
        }
      }
    }
  }

  /// Makes the module ordinary again without the other ranks, unless `finish` has done so collectively.
  void hand_back() noexcept {
    const bool finished = !reducer_ && units_.empty();
    remove_hooks();
    units_.clear();
    try {
      if (!finished) {
        move_rest(home_);
      }
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device has failed, which the run has thrown
    }
  }

  void remove_hooks() {
    if (backend_ != nullptr) {
      backend_->set_service(nullptr);
    }
    gatherer_.reset();
    reducer_.reset();
  }

  /// A byte for each unit says whether this rank wants its weights, and whether its gradients are ready.
  void request() {
    std::string flags(std::max(units_.size(), reducer_->units().size()), '\0');
    for (std::size_t unit = 0; unit < flags.size(); ++unit) {
      flags[unit] = static_cast<char>((gatherer_->wants(unit) ? kWanted : 0) |
                                      (unit < reducer_->units().size() && reducer_->ready(unit) ? kReady : 0));
    }
    if (backend_ != nullptr) {
      backend_->exchange(Topic::service, flags);
    } else {
      serve({flags});
    }
  }

  void serve(const std::vector<std::string>& requests) {
    const auto any = [&](const auto& holds) {
      return std::ranges::any_of(requests, [&](const std::string& flags) { return !flags.empty() && holds(flags); });
    };
    gatherer_->gather_agreed(
        [&](std::size_t unit) { return any([&](auto& flags) { return (flags[unit] & kWanted) != 0; }); });
    reducer_->launch_agreed(
        [&](std::size_t unit) { return !any([&](auto& flags) { return (flags[unit] & kReady) == 0; }); });
  }

  nlohmann::json report_of(const AccumulationWindow& own) const {
    std::vector<bool> used(weights().size());
    for (std::size_t i = 0; i < used.size(); ++i) {
      used[i] = reducer_->used()[i] != 0 || weights()[i].second.grad().defined();
    }
    nlohmann::json report = window_report(own, used);
    if (!ordered_ && world_.rank() == 0 && reducer_->arrivals().size() == reducer_->units().size()) {
      report["order"] = reducer_->arrivals();
    }
    return report;
  }

  /// Sets the gradient of each parameter that any rank has used.
  void complete(const std::vector<bool>& used) {
    for (GradBucket& unit : reducer_->units()) {
      unit.complete();
      for (std::size_t member = 0; member < unit.indices().size(); ++member) {
        grads_[unit.indices()[member]] = used[unit.indices()[member]] ? unit.piece(member) : at::Tensor();
      }
    }
    for (std::size_t i = 0; i < grads_.size(); ++i) {
      if (used[i] && !grads_[i].defined() && weights()[i].second.numel() > 0) {
        grads_[i] = all_reduce_unfrozen(i);
      }
    }
  }

  /// A parameter that a callback has unfrozen is in no unit.
  at::Tensor all_reduce_unfrozen(std::size_t index) const {
    const auto& [name, weight] = weights()[index];
    if (sharding_.flattens()) {
      throw Error("'" + name + "' was frozen when the model was sharded, and now has a gradient: start with it " +
                  "trainable, and freeze it in on_fit_begin");
    }
    at::Tensor sum = at::empty_strided(weight.sizes(), weight.strides(), weight.options());
    if (weight.grad().defined()) {
      sum.copy_(weight.grad().to_dense());
    } else {
      sum.zero_();
    }
    all_.wait(all_.all_reduce(sum.as_strided({sum.numel()}, {1})));
    return sum;
  }

  const World& world_;
  C10dBackend* backend_;
  Sharding sharding_;
  at::Device home_;  // a model whose weights are sharded may not fit the device, so it goes back to where it came from
  std::string description_;
  ProcessGroup all_;
  ProcessGroup shards_;
  ProcessGroup replicas_;
  NamedTensors stepped_;
  std::vector<std::optional<FlatSlice>> slices_;
  std::vector<at::Tensor> grads_;
  std::deque<FlatParam> units_;  // none where the optimizer steps the user's own tensors
  std::optional<Reducer> reducer_;
  std::optional<ParamGatherer> gatherer_;
  bool ordered_ = false;
};

}  // namespace etude::detail
