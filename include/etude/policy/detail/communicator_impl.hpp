// The definitions for etude/policy/communicator.hpp.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <string>

#include "etude/policy/communicator.hpp"

namespace etude {
namespace detail {

/// Runs `collective` on the tensor's values, as one contiguous tensor on the World's device. The ranks compare their
/// calls first, since a backend that is given unlike tensors hangs or mixes them up.
inline void run_in_place(const Communicator& communicator, const std::string& name, const at::Tensor& tensor,
                         c10::function_ref<void(const at::Tensor&)> collective) {
  if (communicator.size() == 1) {
    return;
  }
  const std::string call = concat(name, " of ", tensor.scalar_type(), tensor.sizes());
  const std::vector<nlohmann::json> calls = communicator.all_gather_object(call, Topic::collective);
  const auto other = std::ranges::find_if(calls, [&](const nlohmann::json& theirs) { return theirs != calls.front(); });
  if (other != calls.end()) {
    throw Error(concat("rank 0 called ", calls.front().get<std::string>(), ", and rank ", other - calls.begin(), " ",
                       other->get<std::string>(), ": every rank must make the same collective calls"));
  }
  const torch::NoGradGuard no_grad;
  const at::Tensor values = tensor.to(communicator.world().device()).contiguous();
  collective(values);
  if (!values.is_same(tensor)) {
    tensor.copy_(values);
  }
}

}  // namespace detail

ETUDE_INLINE Communicator::Traffic Communicator::traffic() const {
  if (size() == 1) {
    return {};
  }
  const detail::CommBackend& backend = *detail::backend_of(world_);
  return {backend.transfers().collectives, backend.transfers().bytes, backend.agreements().collectives};
}

ETUDE_INLINE void Communicator::all_reduce(const at::Tensor& tensor, Op op) const {
  detail::run_in_place(
      *this, op == Op::sum ? "all_reduce (sum)" : "all_reduce (max)", tensor,
      [&](const at::Tensor& values) { detail::backend_of(world_)->all_reduce(values, op == Op::max); });
}

ETUDE_INLINE void Communicator::broadcast(const at::Tensor& tensor, int from) const {
  detail::require_option(from >= 0 && from < size(), "the rank to broadcast from", from, "one of the job's");
  detail::run_in_place(*this, detail::concat("broadcast (from ", from, ")"), tensor,
                       [&](const at::Tensor& values) { detail::backend_of(world_)->broadcast(values, from); });
}

ETUDE_INLINE at::Tensor Communicator::all_gather(const at::Tensor& tensor) const {
  at::Tensor all = at::stack(std::vector(size(), tensor.detach()));
  detail::run_in_place(*this, "all_gather", all,
                       [&](const at::Tensor& values) { detail::backend_of(world_)->all_gather(values.view(-1)); });
  return all;
}

ETUDE_INLINE std::vector<nlohmann::json> Communicator::all_gather_object(nlohmann::json own,
                                                                         detail::Topic topic) const {
  if (size() > 1) {
    return detail::backend_of(world_)->all_gather_object(topic, own);
  }
  std::vector<nlohmann::json> all;
  all.push_back(std::move(own));
  return all;
}

ETUDE_INLINE nlohmann::json Communicator::broadcast_object(nlohmann::json own, detail::Topic topic) const {
  return std::move(all_gather_object(rank() == 0 ? std::move(own) : nullptr, topic).front());
}

ETUDE_INLINE bool Communicator::all_reduce_and(bool own, detail::Topic topic) const {
  return std::ranges::all_of(all_gather_object(own, topic),
                             [](const nlohmann::json& answer) { return answer == true; });
}

ETUDE_INLINE void Communicator::barrier(detail::Topic topic) const { all_gather_object(nullptr, topic); }

}  // namespace etude
