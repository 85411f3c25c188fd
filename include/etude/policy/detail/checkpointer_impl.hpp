// The definitions for etude/policy/checkpointer.hpp.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "etude/policy/checkpointer.hpp"

namespace etude {

ETUDE_INLINE LoadedState::LoadedState(std::string place, const std::vector<RunState>& writers)
    : place_(std::move(place)) {
  if (writers.empty()) {
    throw InputError(place_ + " has no state: give it at least rank 0's");
  }
  values_ = writers.front().values;
  std::map<std::pair<std::string, std::string>, std::int64_t> filled;
  for (const RunState& state : writers) {
    for (const auto& [part, shards] : state.parts) {
      for (const auto& [name, shard] : shards) {
        const FlatSlice slice = shard.slice.value_or(FlatSlice{shard.tensor.sizes().vec()});
        at::Tensor& whole = tensors_[part][name];
        if (!whole.defined()) {
          whole = at::empty(slice.shape, shard.tensor.scalar_type());
          shapes_[part][name] = slice.shape;
        }
        whole.view(-1).narrow(0, slice.begin, shard.tensor.numel()).copy_(shard.tensor.detach().flatten());
        filled[{part, name}] += shard.tensor.numel();
      }
    }
  }
  for (const auto& [key, count] : filled) {
    if (count != tensors_[key.first][key.second].numel()) {
      throw InputError(detail::concat(place_, ": the slices of '", key.second,
                                      "' do not make up the tensor: give it each writer's state once"));
    }
  }
}

}  // namespace etude
