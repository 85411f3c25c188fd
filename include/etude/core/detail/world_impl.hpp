// The definitions for etude/core/world.hpp.
#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "etude/core/detail/comm_backend.hpp"
#include "etude/core/world.hpp"

namespace etude {

ETUDE_INLINE World::World(at::Device device, int rank, int size, std::shared_ptr<detail::CommBackend> backend)
    : device_(device), rank_(rank), size_(size), backend_(std::move(backend)) {}

ETUDE_INLINE at::Device World::resolve(at::Device device) {
  if (device.is_cpu()) {
    return at::kCPU;
  }
  detail::require_option(device.is_cuda(), "the device", device, "cpu or cuda");
  const auto count = static_cast<int>(torch::cuda::device_count());
  if (count == 0 || std::cmp_greater_equal(device.index(), count)) {
    throw InputError(detail::concat("the device ", device, " was asked for, but LibTorch sees ", count,
                                    " CUDA devices: choose cpu, or check the driver, CUDA_VISIBLE_DEVICES and that "
                                    "LibTorch is a CUDA build"));
  }
  return device.has_index() ? device : c10::impl::VirtualGuardImpl(at::kCUDA).getDevice();
}

namespace detail {

ETUDE_INLINE World WorldAccess::make(at::Device device, int rank, int size, std::shared_ptr<CommBackend> backend) {
  return {device, rank, size, std::move(backend)};
}

ETUDE_INLINE CommBackend* backend_of(const World& world) { return WorldAccess::backend(world); }

}  // namespace detail
}  // namespace etude
