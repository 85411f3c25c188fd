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
      tensors_.push_back(number.tensor().detach().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true).squeeze());
      awaited_.push_back(values_.size());
      values_.push_back(0);
    } else {
      values_.push_back(number.value());
    }
    return values_.size() - 1;
  }

  void send() {
    if (tensors_.empty()) {
      return;
    }
    arriving_ = at::stack(tensors_);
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
    for (std::size_t i = 0; i < awaited_.size(); ++i) {
      values_[awaited_[i]] = arriving_.data_ptr<double>()[i];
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
