// The one engine behind DdpPolicy, DeepSpeedLikePolicy and FsdpPolicy.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/agreement.hpp"
#include "etude/core/checksum.hpp"
#include "etude/core/device.hpp"
#include "etude/core/engine.hpp"
#include "etude/parallel/broadcast.hpp"
#include "etude/parallel/estimate.hpp"
#include "etude/parallel/gatherer.hpp"
#include "etude/parallel/join.hpp"
#include "etude/parallel/reducer.hpp"
#include "etude/parallel/window_report.hpp"

namespace etude::detail {

/// The ranks form groups of `shards`. Within a group each holds a part of the state; the groups are replicas.
/// A template only so that a program on one device does not compile it: g++ optimises every override that it can see.
template <class = void>
class RankEngine final : public Engine {
 public:
  RankEngine(ModuleView module, World world, const Sharding& sharding)
      : Engine(module.parameters()),
        module_(std::move(module)),
        world_(std::move(world)),
        fabric_(fabric_of(world_)),
        sharding_(sharding),
        home_(sharding.stage == 3 && !weights().empty() ? weights().front().second.device() : world_.device()),
        pieces_(weights()),
        slices_(pieces_.size()),
        grads_(pieces_.size()) {
    const int shards = sharding.shards(world_.size());
    const std::vector<UnitPlan> plans = plan_units(module_, sharding, shards);
    require_same(world_, facts_of(plans));
    description_ = sharding.flattens() ? describe(estimate(module_, sharding, world_.size()), sharding) : "";
    if (fabric_ != nullptr) {
      all_ = fabric_->link(1, world_.size());
      shards_ = fabric_->link(1, shards);
      replicas_ = fabric_->link(shards, world_.size() / shards);
    }
    broadcast_all(weights(), 0, all_, world_.device());
    try {
      build(plans);
      share_buffers(0);
    } catch (...) {
      hand_back();
      throw;
    }
    if (fabric_ != nullptr) {
      fabric_->set_service([this](const std::vector<std::string>& requests) { serve(requests); });
    }
  }

  ~RankEngine() override { hand_back(); }

  EngineTraits traits() const override {
    return {.flat = sharding_.flattens(),
            .shards = shards_.size(),
            .autocast = sharding_.working_dtype != at::kFloat ? std::optional(sharding_.working_dtype) : std::nullopt,
            .stop_with_shortest = sharding_.uneven == Uneven::stop_with_shortest,
            .share_buffers_each_update = sharding_.share_buffers_each_update,
            .weights_move = sharding_.stage == 3,
            .description = description_};
  }

  const NamedTensors& parameters() const override { return pieces_; }
  std::optional<Slice> slice(std::size_t index) const override { return slices_[index]; }

  void refresh_weights() override {
    gatherer_->release_all();
    for (UnitWeights& unit : units_) {
      unit.outdate();
      if (!unit.plan().on_demand) {
        unit.start_gather();
      }
    }
    std::ranges::for_each(units_, &UnitWeights::await);
  }

  void backward(const at::Tensor& loss, const at::Tensor& factor, const at::Tensor& keep, bool last) override {
    gatherer_->set_backward(true);
    // The reducer masks the gradients of its units. A parameter that a callback has unfrozen is in none.
    accumulate_if(keep, weights(), [&] { reducer_->backward(loss, factor, keep, last); });
    gatherer_->set_backward(false);
    gatherer_->release_all();
  }

  Window close(Window own) override {
    gatherer_->set_backward(false);
    gatherer_->release_all();
    reducer_->launch_until(reducer_->units().size());
    const std::vector<nlohmann::json> all = gather(world_, Topic::window, report_of(own));
    Window window = merged_window(all);
    if (is_asynchronous(world_.device()) && window.cancelled.empty() && window.weight.defined()) {
      const at::Tensor sums = own.weight.defined() ? at::stack({own.weight, own.losses})
                                                   : at::zeros({2}, at::device(world_.device()).dtype(at::kDouble));
      all_.wait(all_.reduce(sums));
      window.weight = sums[0];
      window.losses = sums[1];
    }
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

  at::Tensor whole_norms(at::Tensor norms, double p) override {
    norms = norms.to(world_.device());
    if (shards_.size() == 1) {
      return norms;
    }
    // A maximum might pass over a NaN.
    norms = std::isinf(p) ? norms.nan_to_num(INFINITY, INFINITY) : norms.pow(p);
    shards_.wait(shards_.reduce(norms, std::isinf(p) ? c10d::ReduceOp::MAX : c10d::ReduceOp::SUM));
    return std::isinf(p) ? norms : norms.pow(1 / p);
  }

  void drop_gradients() override {
    Engine::drop_gradients();
    for (std::size_t i = 0; i < grads_.size(); ++i) {
      pieces_[i].second.mutable_grad().reset();
      grads_[i].reset();
    }
  }

  void share_buffers(int from) override {
    const NamedTensors buffers = module_.buffers();
    if (buffers.empty() || fabric_ == nullptr) {
      return;
    }
    std::vector<Shape> shapes;
    for (std::size_t i = 0; i < buffers.size() && world_.rank() == from; ++i) {
      shapes.push_back(buffers[i].second.sizes().vec());
    }
    shapes = gather(world_, Topic::buffers, shapes)[from];
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (const at::Tensor& buffer = buffers[i].second; buffer.sizes() != shapes.at(i)) {
        buffer.set_data(at::empty(shapes[i], buffer.options()));  // forward has resized it
      }
    }
    broadcast_all(buffers, from, all_, world_.device());
  }

  nlohmann::json standing() const override {
    const auto begun = static_cast<std::int64_t>(sharding_.stage < 2 && reducer_ ? reducer_->launches() : 0);
    return {fabric_ != nullptr ? fabric_->transfers().collectives - begun : 0, begun};
  }

  void catch_up(const std::vector<nlohmann::json>& standings) override {
    for (const nlohmann::json& other : standings) {
      if (other.is_null() || other.at(0) != standing().at(0)) {
        fabric_->abandon("the ranks were left out of step");
      }
    }
    for (const nlohmann::json& other : standings) {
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
    drop_gradients();
    dismiss();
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
      module_.to(device);
    }
    std::vector<UnitGrads> grads;
    for (const UnitPlan& plan : plans) {
      if (sharding_.flattens()) {
        const UnitWeights& unit = units_.emplace_back(plan, weights(), sharding_, shards_, device, home_);
        for (std::size_t member = 0; member < plan.indices.size(); ++member) {
          std::tie(pieces_[plan.indices[member]].second, slices_[plan.indices[member]]) = unit.piece(member);
        }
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
    for (const auto& [name, tensor] : module_.state_dict()) {
      if (tensor.device() != device) {
        tensor.set_data(tensor.detach().to(device));
      }
    }
  }

  /// Makes the module an ordinary one again without the other ranks, unless `finish` has done so with them.
  void hand_back() noexcept {
    const bool finished = !reducer_ && units_.empty();
    dismiss();
    units_.clear();
    try {
      if (!finished) {
        move_rest(home_);
      }
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device has failed, which the run has thrown
    }
  }

  void dismiss() {
    if (fabric_ != nullptr) {
      fabric_->set_service(nullptr);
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
    fabric_ != nullptr ? void(fabric_->exchange(Topic::service, flags)) : serve({flags});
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

  nlohmann::json report_of(const Window& own) const {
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
    for (UnitGrads& unit : reducer_->units()) {
      unit.complete();
      for (std::size_t member = 0; member < unit.indices().size(); ++member) {
        grads_[unit.indices()[member]] = used[unit.indices()[member]] ? unit.piece(member) : at::Tensor();
      }
    }
    for (std::size_t i = 0; i < grads_.size(); ++i) {
      if (used[i] && !grads_[i].defined() && weights()[i].second.numel() > 0) {
        grads_[i] = reduce_unfrozen(i);
      }
    }
  }

  /// A parameter that a callback has unfrozen is in no unit.
  at::Tensor reduce_unfrozen(std::size_t index) const {
    const auto& [name, weight] = weights()[index];
    if (sharding_.flattens()) {
      throw Error("'" + name + "' was frozen when the model was sharded, and now has a gradient: start with it " +
                  "trainable, and freeze it in on_fit_begin");
    }
    at::Tensor sum = at::empty_strided(weight.sizes(), weight.strides(), weight.options());
    weight.grad().defined() ? sum.copy_(weight.grad().to_dense()) : sum.zero_();
    all_.wait(all_.reduce(sum.as_strided({sum.numel()}, {1})));
    return sum;
  }

  ModuleView module_;
  World world_;
  Fabric* fabric_;
  Sharding sharding_;
  at::Device home_;  // a model whose weights are sharded may not fit the device, so it goes back to where it came from
  std::string description_;
  Link all_;
  Link shards_;
  Link replicas_;
  NamedTensors pieces_;
  std::vector<std::optional<Slice>> slices_;
  std::vector<at::Tensor> grads_;
  std::deque<UnitWeights> units_;  // none where the optimizer steps the user's own tensors
  std::optional<Reducer> reducer_;
  std::optional<Gatherer> gatherer_;
  bool ordered_ = false;
};

}  // namespace etude::detail
