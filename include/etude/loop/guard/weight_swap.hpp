// Puts other weights into the model for a while.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "etude/loop/guard/write_values.hpp"
#include "etude/policy/checkpointer.hpp"
#include "etude/policy/detail/module_sync.hpp"
#include "etude/policy/strategy.hpp"

namespace etude::detail {

/// The run's own values wait on the host meanwhile. After `load` and `restore`, the strategy has to gather the weights.
class WeightSwap {
 public:
  /// Puts the buffers aside, since forward may write to them.
  WeightSwap(const Strategy& strategy, const ModuleView& module, const World& world)
      : strategy_(strategy), buffers_(module.buffers()), communicator_(world) {
    std::erase_if(buffers_, [](const auto& entry) { return !is_writable(entry.second); });
    put_aside(buffers_);
  }

  /// Collective. A tensor that `read` lacks, or has in another shape, stays as it is.
  void load(const WeightReader& read) {
    const NamedTensors& parameters = strategy_.parameters();
    put_aside(parameters);  // all come first, since some may share their memory
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (is_writable(parameters[i].second)) {
        load_one(read, parameters[i].first, parameters[i].second, strategy_.slice(i));
      }
    }
    for (const auto& [name, buffer] : buffers_) {
      load_one(read, name, buffer, std::nullopt);
    }
  }

  void restore() {
    for (const auto& [tensor, own] : std::exchange(aside_, {})) {
      if (tensor.sizes() == own.sizes()) {  // or it is a buffer that validation has resized
        write_values(tensor, own);
      }
    }
  }

 private:
  static bool is_writable(const at::Tensor& tensor) { return is_dense(tensor) && !tensor.is_inference(); }

  void put_aside(const NamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors) {
      if (is_writable(tensor)) {
        aside_.emplace_back(tensor, tensor.detach().to(at::kCPU, tensor.scalar_type(), false, /*copy=*/true));
      }
    }
  }

  void load_one(const WeightReader& read, const std::string& name, const at::Tensor& tensor,
                const std::optional<FlatSlice>& slice) const {
    const Shape shape = slice ? slice->shape : tensor.sizes().vec();
    const bool reads = communicator_.rank() == 0;
    const at::Tensor whole = reads ? read(name) : at::empty(shape, tensor.scalar_type());
    if (!communicator_.all_reduce_and(whole.defined() && whole.sizes() == shape, Topic::weights)) {
      return;
    }
    const at::Tensor sent = whole.to(tensor.scalar_type()).contiguous();
    broadcast_tensors({{name, sent}}, 0, communicator_.world());
    write_values(tensor, slice ? sent.view(-1).narrow(0, slice->begin, tensor.numel()) : sent);
  }

  const Strategy& strategy_;
  NamedTensors buffers_;
  Communicator communicator_;
  std::vector<std::pair<at::Tensor, at::Tensor>> aside_;
};

}  // namespace etude::detail
