// The definitions for etude/parallel/join.hpp.
#pragma once

#include <torch/cuda.h>

#include <memory>
#include <string>

#include "etude/core/detail/shared_erased.hpp"
#include "etude/parallel/detail/comm/c10d_backend.hpp"
#include "etude/parallel/detail/comm/environment.hpp"
#include "etude/parallel/detail/comm/rendezvous.hpp"
#include "etude/parallel/join.hpp"

namespace etude {

namespace detail {

inline double timeout_of(const JoinOptions& options) {
  const Environment environment;
  const double seconds = options.timeout_seconds.value_or(
      environment.has("ETUDE_TIMEOUT") ? static_cast<double>(environment.number("ETUDE_TIMEOUT", 1, 1'000'000)) : 600);
  require_option(seconds > 0 && seconds <= 1e6, "timeout_seconds", seconds, "positive, and at most a million");
  return seconds;
}

inline at::Device device_of(const JoinOptions& options, const RankPlacement& place) {
  const auto gpus = static_cast<int>(torch::cuda::device_count());
  const at::Device device = options.device.value_or(gpus > 0 ? at::kCUDA : at::kCPU);
  // A scheduler may show each rank only the GPU that is its own.
  const bool choose = device.is_cuda() && !device.has_index() && gpus > 0 && place.size > 1;
  return World(choose ? at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(place.local_rank % gpus)) : device)
      .device();
}

/// Posting each activity costs the store a message per rank and phase, so the largest jobs do without.
inline constexpr int kMostRanksThatPost = 256;

inline std::shared_ptr<C10dBackend> join(const RankPlacement& place, at::Device device, double timeout) {
  const bool serves = place.rank == 0 && !place.store_served;
  // With a wildcard address, Gloo takes the route's address, or on rank 0 the host name's.
  const bool anywhere = place.listen_address == "0.0.0.0" || place.listen_address == "::";
  const bool moved = serves && !place.listen_address.empty();
  const std::string address = moved ? place.listen_address : place.address;
  const std::string routed = moved ? "" : own_address_towards(address, timeout);
  const std::string own_address = place.listen_address.empty() || anywhere ? routed : place.listen_address;
  const StorePtr server = open_store(address, place.port, serves, timeout, /*only_there=*/moved);
  const std::string prefix = Rendezvous(server, place.rank, place.size, timeout).meet();
  const StorePtr store = under(prefix, server);
  return make_shared_erased<C10dBackend>(
      BackendSetup{.watchdog = {.store = under(prefix, open_store(address, place.port, /*serve=*/false, timeout)),
                                .board = place.size <= kMostRanksThatPost ? store : StorePtr(),
                                .rank = place.rank,
                                .size = place.size,
                                .timeout = timeout,
                                .first_serves_store = !place.store_served},
                   .store = store,
                   .device = device,
                   .address = own_address});
}

/// Inline in both modes, so that a program that mixes them joins only once.
inline const World& join_once(const RankPlacement& place, at::Device device, const JoinOptions& options) {
  // Never destroyed: at exit, the other ranks may still be reading from this rank's store.
  static const auto* const joined =
      new World(WorldAccess::make(device, place.rank, place.size, join(place, device, timeout_of(options))));
  return *joined;
}

}  // namespace detail

ETUDE_INLINE World World::from_env(const JoinOptions& options) {
  const detail::RankPlacement place = detail::Environment().placement();
  const at::Device device = detail::device_of(options, place);
  if (place.size == 1) {
    return detail::WorldAccess::alone(device, detail::Environment().overruled_launcher());
  }
  const World& joined = detail::join_once(place, device, options);
  if (joined.device() != device) {
    throw InputError(detail::concat("this process has joined its job on ", joined.device(), ", not on ", device));
  }
  return joined;
}

ETUDE_INLINE World adopt_group(const c10::intrusive_ptr<c10d::Backend>& group,
                               const c10::intrusive_ptr<c10d::Store>& store, const JoinOptions& options) {
  if (!group || !store) {
    throw InputError("adopt_group was given a null group or store: pass the group, and the store it was made with");
  }
  const at::Device device = World(options.device.value_or(detail::is_nccl(*group) ? at::kCUDA : at::kCPU)).device();
  if (group->getSize() == 1) {
    return World(device);
  }
  const double timeout = detail::timeout_of(options);
  const detail::StorePtr own =
      detail::under(detail::Rendezvous(store, group->getRank(), group->getSize(), timeout).meet(), store);
  const detail::WatchdogOptions watch{.store = own,
                                      .rank = group->getRank(),
                                      .size = group->getSize(),
                                      .timeout = timeout,
                                      .first_serves_store = true,
                                      .hosts_group = group};
  return detail::WorldAccess::make(device, watch.rank, watch.size,
                                   detail::make_shared_erased<detail::C10dBackend>(
                                       detail::BackendSetup{.watchdog = watch, .store = own, .device = device}));
}

}  // namespace etude
