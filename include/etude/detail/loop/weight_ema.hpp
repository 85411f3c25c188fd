// The exponential moving average (EMA) of the weights, or their plain running mean.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "etude/core/fit_options.hpp"
#include "etude/core/state.hpp"

namespace etude::detail {

/// Frozen parameters and buffers are not averaged.
class WeightEma {
 public:
  WeightEma(const RunningAverage& options, const NamedTensors& parameters) : options_(options) {
    for (const auto& [name, weight] : parameters) {
      if ((options.ema_decay > 0 || options.interval > 0) && weight.requires_grad()) {
        names_.push_back(name);
        weights_.push_back(weight);
      }
    }
  }

  /// Call with the weights as update number `update` left them. The first sample starts the average.
  void observe(std::int64_t update) {
    if (weights_.empty() || update % std::max<std::int64_t>(options_.interval, 1) != 0) {
      return;
    }
    const torch::NoGradGuard no_grad;
    if (samples_++ == 0) {
      start();
    } else {
      const double share = options_.ema_decay > 0 ? 1 - options_.ema_decay : 1 / static_cast<double>(samples_);
      std::vector<at::Tensor> wide(weights_.size());
      std::ranges::transform(weights_, wide.begin(), [](const at::Tensor& weight) { return widened(weight, false); });
      at::_foreach_lerp_(means_, wide, share);
    }
  }

  /// Puts the average into the model, and says whether there is one. The weights wait aside for `withdraw`.
  bool apply() {
    const torch::NoGradGuard no_grad;
    for (std::size_t i = aside_.size(); i < means_.size(); ++i) {
      aside_.push_back(weights_[i].clone());
      weights_[i].copy_(means_[i]);
    }
    return !means_.empty();
  }

  bool withdraw() {
    const torch::NoGradGuard no_grad;
    for (std::size_t i = 0; i < aside_.size(); ++i) {
      weights_[i].copy_(aside_[i]);
    }
    return !std::exchange(aside_, {}).empty();
  }

  State save_state() const {
    State state{.values = {{"samples", samples_}}};
    for (std::size_t i = 0; i < means_.size(); ++i) {
      state.tensors[names_[i]] = means_[i];
    }
    return state;
  }

  /// A parameter that the state lacks starts from its weight.
  void load_state(const State& state) {
    const torch::NoGradGuard no_grad;
    samples_ = weights_.empty() ? 0 : state.values.at("samples").get<std::int64_t>();
    if (samples_ > 0) {
      start();
    }
    for (std::size_t i = 0; i < means_.size(); ++i) {
      if (state.tensors.contains(names_[i])) {
        means_[i].copy_(state.tensors.at(names_[i]));
      }
    }
  }

 private:
  /// In 16 bits, a small share of a difference would round to nothing.
  static at::Tensor widened(const at::Tensor& weight, bool copy) {
    return weight.to(at::promote_types(weight.scalar_type(), at::kFloat), /*non_blocking=*/false, copy);
  }

  void start() {
    means_.resize(weights_.size());
    std::ranges::transform(weights_, means_.begin(), [](const at::Tensor& weight) { return widened(weight, true); });
  }

  RunningAverage options_;
  std::vector<std::string> names_;
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> means_;
  std::vector<at::Tensor> aside_;
  std::int64_t samples_ = 0;
};

}  // namespace etude::detail
