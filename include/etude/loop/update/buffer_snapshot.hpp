// A copy of the model's buffers from before an update, so that a skipped update leaves no trace in them.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/device.hpp"
#include "etude/core/detail/tensor_memory.hpp"
#include "etude/core/state.hpp"
#include "etude/loop/guard/write_values.hpp"

namespace etude::detail {

/// Buffers of one dtype are copied into one flat tensor, so that the work takes a few kernels however many there are.
class BufferSnapshot {
 public:
  explicit BufferSnapshot(NamedTensors buffers) : next_(std::move(buffers)) {}

  /// Call when the module has other buffers. A buffer that has replaced another under the same name gets the replaced
  /// buffer's value on a restore.
  void follow(const NamedTensors& buffers) {
    const std::map<std::string, at::Tensor> by_name(buffers.begin(), buffers.end());
    for (Pack& pack : packs_) {
      for (std::size_t i = 0; i < pack.live.size(); ++i) {
        const auto found = by_name.find(pack.names[i]);
        if (found != by_name.end() && is_dense(found->second) && found->second.dtype() == pack.live[i].dtype()) {
          pack.live[i] = found->second;
        }
      }
    }
    next_ = buffers;
  }

  void take() {
    const torch::NoGradGuard no_grad;
    if (next_) {
      make_packs(*std::exchange(next_, std::nullopt));
    }
    for (Pack& pack : packs_) {
      if (!pack.fits()) {
        pack.before = FlatBuffer(pack.live);
        pack.after = {};
      }
      at::_foreach_copy_(pack.before.parts, pack.live);
    }
  }

  void restore() {
    const torch::NoGradGuard no_grad;
    for (Pack& pack : packs_) {
      for (std::size_t i = 0; i < pack.before.parts.size(); ++i) {
        // A buffer that forward has resized, such as a table of positions, has no earlier value to go back to.
        if (pack.live[i].sizes() == pack.before.parts[i].sizes()) {
          write_values(pack.live[i], pack.before.parts[i]);
        }
      }
    }
  }

  /// Restores if the scalar `skip` is not 0, without reading it from a GPU.
  void restore_if(const at::Tensor& skip) {
    if (!is_asynchronous(skip.device()) || !std::ranges::all_of(packs_, &Pack::fits)) {
      if (!packs_.empty() && skip.item<float>() != 0) {
        restore();
      }
    } else {
      select_on_device(skip);
    }
  }

  void select_on_device(const at::Tensor& skip) {
    const torch::NoGradGuard no_grad;
    for (Pack& pack : packs_) {
      if (pack.after.parts.empty()) {
        pack.after = FlatBuffer(pack.live);
      }
      at::_foreach_copy_(pack.after.parts, pack.live);
      at::where_out(pack.after.whole, skip.ne(0), pack.before.whole, pack.after.whole);
      at::_foreach_copy_(pack.live, pack.after.parts);
    }
  }

 private:
  struct FlatBuffer {
    FlatBuffer() = default;
    explicit FlatBuffer(const std::vector<at::Tensor>& like) {
      std::vector<std::int64_t> sizes(like.size());
      std::ranges::transform(like, sizes.begin(), &at::Tensor::numel);
      whole = at::empty({c10::sum_integers(sizes)}, like.front().options());
      parts = whole.split_with_sizes(sizes);
      for (std::size_t i = 0; i < like.size(); ++i) {
        parts[i] = parts[i].view(like[i].sizes());
      }
    }
    at::Tensor whole;
    std::vector<at::Tensor> parts;
  };

  struct Pack {
    bool fits() const { return std::ranges::equal(live, before.parts, {}, &at::Tensor::sizes, &at::Tensor::sizes); }
    std::vector<std::string> names;
    std::vector<at::Tensor> live;
    FlatBuffer before;
    FlatBuffer after;
  };

  /// A buffer that is not dense is a constant, and is left out.
  void make_packs(const NamedTensors& buffers) {
    packs_.clear();
    for (const auto& [name, buffer] : buffers) {
      if (is_dense(buffer)) {
        const auto found =
            std::ranges::find(packs_, buffer.dtype(), [](const Pack& other) { return other.live.front().dtype(); });
        Pack& pack = found == packs_.end() ? packs_.emplace_back() : *found;
        pack.names.push_back(name);
        pack.live.push_back(buffer);
      }
    }
  }

  std::vector<Pack> packs_;
  std::optional<NamedTensors> next_;  // the buffers to take from now on, if they differ from the packs' buffers
};

}  // namespace etude::detail
