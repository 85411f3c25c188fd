// One unit's weights: the flat copy that the model computes with, and this rank's part of the master copy.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "etude/parallel/detail/comm/process_group.hpp"
#include "etude/parallel/detail/zero/flat_buffer.hpp"
#include "etude/parallel/detail/zero/unit_plan.hpp"
#include "etude/parallel/detail/zero/weight_access_hook.hpp"

namespace etude::detail {

/// The elements of a unit's `member` that fall in this rank's part, as (first in the member, first in the part, count).
inline std::array<std::int64_t, 3> overlap(const UnitPlan& plan, std::size_t member, std::int64_t numel,
                                           const ProcessGroup& shards) {
  const std::int64_t length = plan.length / shards.size();
  const std::int64_t start = plan.offsets[member] - (shards.rank() * length);
  const std::int64_t from = std::clamp<std::int64_t>(start, 0, length);
  return {std::clamp<std::int64_t>(-start, 0, numel), from, std::clamp<std::int64_t>(start + numel, 0, length) - from};
}

/// While this lives, the user's parameters are views of its flat copy.
class FlatParam {
 public:
  /// The model computes on `device`, and its parameters are on `home` afterwards.
  FlatParam(const UnitPlan& plan, const NamedTensors& weights, const Sharding& sharding, ProcessGroup shards,
            at::Device device, at::Device home)
      : plan_(plan), shards_(std::move(shards)), device_(device), home_(home) {
    const torch::NoGradGuard no_grad;
    const FlatBuffer full(plan.length, at::device(device).dtype(plan.master));
    full.whole().zero_();
    for (std::size_t member = 0; member < plan.indices.size(); ++member) {
      const at::Tensor& weight = weights[plan.indices[member]].second;
      members_.push_back({weight, weight.sizes().vec(), weight.strides().vec()});
      view_of(full.whole(), member).copy_(weight);
    }
    const bool offloaded = plan.trainable ? sharding.offload_optimizer : sharding.offload_weights;
    const bool shares = !plan.on_demand && plan.working == plan.master && !(offloaded && device.is_cuda());
    master_ = shards_.own_part(full.whole()).to(offloaded ? at::kCPU : device, plan.master, false, /*copy=*/!shares);
    if (plan.on_demand && master_.device() != device && !sharding.offload_weights) {
      staged_ = master_.to(device, plan.working);
    }
    working_ = full;
    if (plan.working != plan.master) {
      working_ = FlatBuffer(plan.length, at::device(device).dtype(plan.working));
      working_.whole().copy_(full.whole());
    }
    own_working_ = shards_.own_part(working_.whole());
    for (std::size_t member = 0; member < members_.size(); ++member) {
      WeightAccessHook::point(members_[member].weight, view_of(working_.whole(), member), /*marked=*/plan.on_demand);
    }
    release();
  }
  FlatParam(const FlatParam&) = delete;
  FlatParam& operator=(const FlatParam&) = delete;

  ~FlatParam() {
    try {
      if (!members_.empty()) {
        salvage();
      }
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device has failed, which the run has thrown
    }
  }

  const UnitPlan& plan() const { return plan_; }
  const c10::StorageImpl* storage() const { return working_.storage(); }
  /// Whether the working copy is whole, or is being gathered.
  bool present() const { return !plan_.on_demand || gathered_; }
  /// Allocates a gather's memory beforehand, while a lack of memory concerns this rank alone.
  void reserve() const { working_.allocate(); }

  /// This rank's elements of a member, for the optimizer.
  std::pair<at::Tensor, FlatSlice> piece(std::size_t member) const {
    const at::Tensor& weight = members_[member].weight;
    const auto [begin, from, count] = overlap(plan_, member, weight.numel(), shards_);
    return {master_.narrow(0, from, count).detach().requires_grad_(plan_.trainable), {weight.sizes().vec(), begin}};
  }

  /// Starts making the working copy whole. All ranks of the group call it together.
  void start_gather() {
    const torch::NoGradGuard no_grad;
    await();
    if (!plan_.on_demand || !present()) {
      working_.allocate();
      if (!master_.is_alias_of(own_working_)) {
        own_working_.copy_(staged_.defined() ? staged_ : master_);
      }
    }
    work_ = shards_.all_gather(working_.whole());
    gathered_ = true;
  }

  void await() {
    shards_.wait(work_);
    work_.reset();
  }

  void release() {
    await();
    if (plan_.on_demand) {
      working_.release();
      gathered_ = false;
    }
  }

  /// Call when the master copy has changed.
  void outdate() {
    release();
    if (staged_.defined() && plan_.trainable) {
      staged_.copy_(master_);
    }
  }

  /// Gives the user's parameters whole memory of their own again. All ranks of the group call it together.
  void finish() {
    const torch::NoGradGuard no_grad;
    release();
    const at::Tensor whole = at::empty({plan_.length}, at::device(device_).dtype(plan_.master));
    shards_.own_part(whole).copy_(master_);
    shards_.synchronize(shards_.all_gather(whole));
    hand_back(whole);
  }

 private:
  struct Member {
    at::Tensor weight;
    Shape sizes;  // which a refused set_data may have changed since
    Shape strides;
  };

  /// With a rank lost, that rank's shard is gone. NaN says so; the checkpoint has the weights.
  void salvage() {
    const torch::NoGradGuard no_grad;
    at::Tensor whole = working_.whole();
    if (plan_.on_demand || work_) {
      whole = at::full({plan_.length}, std::numeric_limits<double>::quiet_NaN(), master_.options());
    }
    whole = whole.to(plan_.master);
    shards_.own_part(whole).copy_(master_);
    hand_back(whole);
  }

  at::Tensor view_of(const at::Tensor& whole, std::size_t member) const {
    const Shape& sizes = members_[member].sizes;
    return whole.narrow(0, plan_.offsets[member], c10::multiply_integers(sizes)).view(sizes);
  }

  void hand_back(const at::Tensor& whole) {
    for (std::size_t member = 0; member < members_.size(); ++member) {
      const auto& [weight, sizes, strides] = members_[member];
      const at::Tensor own = at::empty_strided(sizes, strides, whole.options().device(home_));
      WeightAccessHook::point(weight, own.copy_(view_of(whole, member)), /*marked=*/false);
    }
    members_.clear();
  }

  UnitPlan plan_;
  ProcessGroup shards_;
  at::Device device_;
  at::Device home_;
  std::vector<Member> members_;
  FlatBuffer working_;
  at::Tensor own_working_;
  at::Tensor master_;  // the same memory as `own_working_`, where that is always present and as good
  at::Tensor staged_;  // a copy on the device, where only the optimizer is offloaded
  WorkPtr work_;
  bool gathered_ = false;
};

}  // namespace etude::detail
