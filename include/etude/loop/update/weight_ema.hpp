// The exponential moving average (EMA) of the weights, or their plain running mean.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/device.hpp"
#include "etude/core/detail/tensor_memory.hpp"
#include "etude/core/fit_options.hpp"
#include "etude/policy/detail/module_sync.hpp"

namespace etude::detail {

/// A parameter is averaged from when it is first trainable. Until then it was constant, so its value is its average.
/// A sample is queued before its update's outcome is known, and the device drops it if that update was skipped.
class WeightEma {
 public:
  /// `applied` is the run's count of updates. Except in `observe`, the last update's outcome must have been read.
  WeightEma(const RunningAverage& options, const NamedTensors& parameters, const std::int64_t& applied)
      : options_(options), applied_(applied), frozen_(enabled() ? parameters : NamedTensors{}) {
    add_trainable({});
  }

  /// Call with the module's buffers, at the start and whenever the buffers have been added to or replaced.
  void follow_buffers(const NamedTensors& buffers) {
    if (!enabled() || !options_.buffers) {
      return;
    }
    std::map<std::string, Entry> before = std::exchange(buffers_, {});
    for (const auto& [name, buffer] : buffers) {
      if (buffer.is_floating_point() && is_dense(buffer) && !buffer.is_inference() && is_persistent(buffer)) {
        buffers_[name] = {buffer, before[name].mean};
      }
    }
  }

  /// Call before each step.
  void before_step() {
    count_sample();
    update_ = applied_ + 1;
    add_trainable({});
    start_missing();
  }

  /// Call after each step and its callbacks, with the device's decision to skip it.
  void observe(const at::Tensor& skip) {
    if (parameters_.empty() || update_ % std::max<std::int64_t>(options_.interval, 1) != 0) {
      return;
    }
    const torch::NoGradGuard no_grad;
    sampled_update_ = update_;
    if (samples_ == 0) {
      for_each([](const std::string&, Entry& entry) { entry.mean = widened(entry.value, /*copy=*/true); });
      return;
    }
    start_missing();
    std::map<bool, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> lists;
    for_each([&](const std::string&, const Entry& entry) {
      auto& [means, values] = lists[is_asynchronous(entry.value.device())];
      means.push_back(entry.mean);
      values.push_back(widened(entry.value, /*copy=*/false));
    });
    const double share = options_.ema_decay > 0 ? 1 - options_.ema_decay : 1 / static_cast<double>(samples_ + 1);
    for (const auto& [asynchronous, list] : lists) {
      if (asynchronous) {
        const std::vector<at::Tensor> moves = at::_foreach_sub(list.second, list.first);
        at::_foreach_mul_(moves, (1 - skip) * share);
        at::_foreach_add_(list.first, moves);
      } else if (skip.item<float>() == 0) {
        at::_foreach_lerp_(list.first, list.second, share);
      }
    }
  }

  /// Collective. Gives all ranks the buffers' averages of the rank that the buffers themselves have come from.
  void broadcast_buffers(int lead_rank, const World& world) {
    count_sample();
    if (samples_ == 0 || buffers_.empty()) {
      return;
    }
    const torch::NoGradGuard no_grad;
    start_missing();
    NamedTensors means;
    for (const auto& [name, entry] : buffers_) {
      entry.mean.copy_(entry.mean.where(entry.mean.isfinite(), entry.value));  // a mask's infinities have no mean
      means.emplace_back(name, entry.mean);
    }
    broadcast_tensors(means, lead_rank, world);
  }

  /// Puts the average into the model, and gives false if there is no average yet. The weights wait aside for
  /// `withdraw`.
  bool apply() {
    count_sample();
    if (samples_ == 0) {
      return false;
    }
    const torch::NoGradGuard no_grad;
    // All are put aside first, since some may share their memory.
    for_each([&](const std::string&, const Entry& entry) { aside_.emplace_back(entry.value, entry.value.clone()); });
    for_each([](const std::string&, const Entry& entry) { entry.value.copy_(entry.mean); });
    return true;
  }

  bool withdraw() {
    const torch::NoGradGuard no_grad;
    for (const auto& [value, raw] : aside_) {
      if (value.sizes() == raw.sizes()) {  // or it is a buffer that validation has resized
        value.copy_(raw);
      }
    }
    return !std::exchange(aside_, {}).empty();
  }

  State save_state() {
    count_sample();
    State state{.values = {{"samples", samples_}}};
    if (samples_ > 0) {
      for_each([&](const std::string& name, const Entry& entry) { state.tensors[name] = entry.mean; });
    }
    return state;
  }

  /// A tensor that the state lacks starts from its value.
  void load_state(const State& state) {
    const torch::NoGradGuard no_grad;
    samples_ = enabled() ? state.values.at("samples").get<std::int64_t>() : 0;
    add_trainable(state.tensors);
    start_missing();
    for_each([&](const std::string& name, const Entry& entry) {
      if (state.tensors.contains(name)) {
        entry.mean.copy_(state.tensors.at(name));
      }
    });
  }

  bool enabled() const { return options_.ema_decay > 0 || options_.interval > 0; }

 private:
  struct Entry {
    at::Tensor value{};
    at::Tensor mean{};
  };

  /// In 16 bits, a small share of a difference would round to nothing.
  static at::Tensor widened(const at::Tensor& value, bool copy) {
    return value.detach().to(at::promote_types(value.scalar_type(), at::kFloat), /*non_blocking=*/false, copy);
  }

  void for_each(c10::function_ref<void(const std::string&, Entry&)> visit) {
    for (auto* entries : {&parameters_, &buffers_}) {
      for (auto& [name, entry] : *entries) {
        visit(name, entry);
      }
    }
  }

  /// Starts to follow the trainable parameters, and the frozen parameters that have an average in a checkpoint.
  void add_trainable(const std::map<std::string, at::Tensor>& averaged) {
    const auto joins = [&](const auto& entry) {
      return entry.second.requires_grad() || averaged.contains(entry.first);
    };
    for (const auto& entry : frozen_) {
      if (joins(entry)) {
        parameters_[entry.first] = {entry.second};
      }
    }
    std::erase_if(frozen_, joins);
  }

  /// Starts the average of each tensor that has joined since the first sample, and of a buffer that has been resized.
  void start_missing() {
    for_each([&](const std::string&, Entry& entry) {
      if (samples_ > 0 && (!entry.mean.defined() || entry.mean.sizes() != entry.value.sizes())) {
        entry.mean = widened(entry.value, /*copy=*/true);
      }
    });
  }

  void count_sample() {
    if (const std::int64_t update = std::exchange(sampled_update_, 0); update > 0 && applied_ >= update) {
      ++samples_;
    }
  }

  RunningAverage options_;
  const std::int64_t& applied_;
  NamedTensors frozen_;
  std::map<std::string, Entry> parameters_;
  std::map<std::string, Entry> buffers_;
  std::vector<std::pair<at::Tensor, at::Tensor>> aside_;
  std::int64_t samples_ = 0;
  /// The number of the update under way, and of the update whose sample has not been counted yet.
  std::int64_t update_ = 0;
  std::int64_t sampled_update_ = 0;
};

}  // namespace etude::detail
