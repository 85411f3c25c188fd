// Where a segment's graphs leave the weights' gradients.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include <map>

#include "etude/segment/detail/leaves.hpp"

namespace etude::detail {

/// One flat tensor for each dtype, so that the graphs of all shapes share the memory, and one kernel copies the
/// gradients out.
class GradientSlots {
 public:
  explicit GradientSlots(Tensors weights) : weights_(std::move(weights)) {
    constexpr std::int64_t alignment = 64;  // which the fused optimizers' fast path needs
    std::map<at::ScalarType, std::int64_t> lengths;
    for (const at::Tensor& weight : weights_) {
      offsets_.push_back(lengths[weight.scalar_type()]);
      lengths[weight.scalar_type()] += (weight.numel() + alignment - 1) / alignment * alignment;
    }
    for (const auto& [dtype, length] : lengths) {
      flats_[dtype] = at::zeros({length}, at::device(weights_.front().device()).dtype(dtype));
    }
  }

  const Tensors& weights() const { return weights_; }

  /// Takes a gradient for each weight, or an undefined tensor.
  void fill(at::TensorList grads) const {
    const Tensors slots = parts_of(flats_);
    // One pair that differs in dtype or layout would make a call copy each tensor with a kernel of its own.
    std::map<std::pair<at::ScalarType, bool>, std::pair<Tensors, Tensors>> lists;
    for (std::size_t i = 0; i < slots.size(); ++i) {
      if (grads[i].defined()) {
        auto& [targets, sources] = lists[{slots[i].scalar_type(), slots[i].strides() == grads[i].strides()}];
        targets.push_back(slots[i]);
        sources.push_back(grads[i]);
      }
    }
    for (const auto& [kind, list] : lists) {
      at::_foreach_copy_(list.first, list.second);
    }
  }

  /// Tensors that nothing else refers to, so that autograd keeps them without a further copy.
  Tensors copy() const {
    Flats copies = flats_;
    for (auto& [dtype, flat] : copies) {
      flat = flat.clone();
    }
    return parts_of(copies);
  }

 private:
  using Flats = std::map<at::ScalarType, at::Tensor>;

  Tensors parts_of(const Flats& flats) const {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    Tensors parts(weights_.size());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      parts[i] =
          flats.at(weights_[i].scalar_type()).as_strided(weights_[i].sizes(), weights_[i].strides(), offsets_[i]);
    }
    return parts;
  }

  Tensors weights_;
  std::vector<std::int64_t> offsets_;
  Flats flats_;
};

}  // namespace etude::detail
