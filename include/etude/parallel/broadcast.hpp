// Gives every rank one rank's tensors.
#pragma once

#include <cstdint>
#include <vector>

#include "etude/core/state.hpp"
#include "etude/parallel/link.hpp"

namespace etude::detail {

/// Tensors of any types travel together, as bytes, through a bounded buffer on `device`. An expanded, sparse or
/// inference tensor is a constant, and stays as it is.
inline void broadcast_all(const NamedTensors& tensors, int from, const Link& link, at::Device device) {
  constexpr std::int64_t most_bytes = std::int64_t{32} << 20U;
  const torch::NoGradGuard no_grad;
  std::vector<at::Tensor> pack;
  std::vector<std::int64_t> starts{0};
  const auto send = [&] {
    const at::Tensor bytes = at::empty({starts.back()}, at::device(device).dtype(at::kByte));
    std::vector<at::Tensor> places;
    places.reserve(pack.size());
    for (std::size_t i = 0; i < pack.size(); ++i) {
      places.push_back(bytes.narrow(0, starts[i], static_cast<std::int64_t>(pack[i].nbytes()))
                           .view(pack[i].scalar_type())
                           .view(pack[i].sizes()));
    }
    if (link.rank() == from) {
      at::_foreach_copy_(places, pack);
    }
    link.wait(link.broadcast(bytes, from));
    if (link.rank() != from) {
      at::_foreach_copy_(pack, places);
    }
    pack.clear();
    starts.resize(1);
  };
  for (const auto& [name, tensor] : tensors) {
    if (link.size() > 1 && tensor.layout() == at::kStrided && tensor.is_non_overlapping_and_dense() &&
        !tensor.is_inference() && tensor.numel() > 0) {
      pack.push_back(tensor);
      starts.push_back(starts.back() + static_cast<std::int64_t>((tensor.nbytes() + 15) / 16 * 16));
    }
    if (starts.back() >= most_bytes) {
      send();
    }
  }
  if (!pack.empty()) {
    send();
  }
}

}  // namespace etude::detail
