// Brings numbers from the device to the host in one copy, which nobody waits for until they are needed.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/types.h>

#include <cstddef>
#include <optional>
#include <vector>

#include "etude/core/step_output.hpp"

namespace etude::detail {

/// Used in this order: `add` any number of times, `send`, `wait`, then read.
class Readback {
 public:
  using Slot = std::size_t;

  explicit Readback(at::Device device) : device_(device) {}

  Slot add(const Number& number) {
    if (number.is_tensor() && number.tensor().device() == device_) {
      // The copy drops the autograd graph, and is safe from later writes to the user's tensor.
      return add_all(number.tensor().detach().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true).view({1}));
    }
    values_.push_back(number.value());
    return values_.size() - 1;
  }

  /// Takes an fp64 vector that nothing writes to before `send`, and gives the first of its consecutive slots.
  Slot add_all(const at::Tensor& vector) {
    const Slot first = values_.size();
    tensors_.push_back(vector.to(device_));
    values_.resize(first + vector.numel());
    for (Slot slot = first; slot < values_.size(); ++slot) {
      awaited_.push_back(slot);
    }
    return first;
  }

  void send() {
    if (tensors_.empty()) {
      return;
    }
    arriving_ = at::cat(tensors_);
    tensors_.clear();
    if (device_.is_cuda()) {
      arriving_ = at::empty(arriving_.sizes(), at::dtype(at::kDouble).pinned_memory(true))
                      .copy_(arriving_, /*non_blocking=*/true);
      arrived_.emplace(device_.type()).record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
    }
  }

  /// Waits for the copy alone, not for work that was queued after it.
  void wait() {
    if (arrived_) {
      arrived_->synchronize();
    }
    const double* next = awaited_.empty() ? nullptr : arriving_.data_ptr<double>();
    for (const Slot slot : awaited_) {
      values_[slot] = *next++;
    }
  }

  double operator[](Slot slot) const { return values_[slot]; }

 private:
  at::Device device_;
  std::vector<double> values_;
  std::vector<at::Tensor> tensors_;
  std::vector<Slot> awaited_;
  at::Tensor arriving_;
  std::optional<c10::Event> arrived_;
};

}  // namespace etude::detail
