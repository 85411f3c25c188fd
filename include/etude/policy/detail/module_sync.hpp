// Gives every rank one rank's tensors.
#pragma once

#include <cstdint>
#include <vector>

#include "etude/core/detail/checksum.hpp"
#include "etude/core/detail/tensor_memory.hpp"
#include "etude/core/state.hpp"
#include "etude/policy/detail/rank_checks.hpp"

namespace etude::detail {

/// Collective. Tensors of any types travel together, as bytes, through a bounded buffer on the device. An expanded,
/// sparse or inference tensor is a constant, and stays as it is.
inline void broadcast_tensors(const NamedTensors& tensors, int from, const World& world) {
  constexpr std::int64_t most_bytes = std::int64_t{32} << 20U;
  const torch::NoGradGuard no_grad;
  std::vector<at::Tensor> pack;
  std::vector<std::int64_t> starts{0};
  const auto send = [&] {
    const at::Tensor bytes = at::empty({starts.back()}, at::device(world.device()).dtype(at::kByte));
    std::vector<at::Tensor> places;
    places.reserve(pack.size());
    for (std::size_t i = 0; i < pack.size(); ++i) {
      places.push_back(bytes.narrow(0, starts[i], static_cast<std::int64_t>(pack[i].nbytes()))
                           .view(pack[i].scalar_type())
                           .view(pack[i].sizes()));
    }
    if (world.rank() == from) {
      at::_foreach_copy_(places, pack);
    }
    backend_of(world)->broadcast(bytes, from);
    if (world.rank() != from) {
      at::_foreach_copy_(pack, places);
    }
    pack.clear();
    starts.resize(1);
  };
  for (const auto& [name, tensor] : tensors) {
    if (world.size() > 1 && is_dense(tensor) && !tensor.is_inference() && tensor.numel() > 0) {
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

/// Collective. `broadcast_tensors` for buffers, which forward may have resized on some ranks.
inline void broadcast_buffers(const NamedTensors& buffers, int from, const Communicator& communicator) {
  Facts kinds;
  Checksum all_kinds;
  for (const auto& [name, buffer] : buffers) {
    all_kinds.add(name).add(kinds["the buffer '" + name + "'"] = toString(buffer.scalar_type()));
  }
  std::vector<Shape> shapes;
  for (std::size_t i = 0; i < buffers.size() && communicator.rank() == from; ++i) {
    shapes.push_back(buffers[i].second.sizes().vec());
  }
  const std::vector<nlohmann::json> all =
      communicator.all_gather_object(nlohmann::json::array({all_kinds.text(), shapes}), Topic::buffers);
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank][0] != all[0][0]) {
      const std::vector<nlohmann::json> lists = communicator.all_gather_object(kinds, Topic::buffers);
      throw Error(list_of(differences(lists[0], lists[rank], " is ", " on rank 0 and ", concat(" on rank ", rank))) +
                  ": register each buffer on all ranks, in the model's constructor");
    }
  }
  shapes = all[from][1];
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (const at::Tensor& buffer = buffers[i].second; buffer.sizes() != shapes.at(i)) {
      buffer.set_data(at::empty(shapes[i], buffer.options()));
    }
  }
  broadcast_tensors(buffers, from, communicator.world());
}

}  // namespace etude::detail
