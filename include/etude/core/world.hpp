// Where a process trains.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/cuda.h>
#include <torch/types.h>

#include <utility>

#include "etude/core/error.hpp"

namespace etude {

/// This process's device, and its place among the ranks of the job.
class World {
 public:
  /// One process, on the current CUDA device where there is one, else on the CPU.
  World() : World(torch::cuda::is_available() ? at::kCUDA : at::kCPU) {}

  /// One process on the given device.
  explicit World(at::Device device) : device_(resolve(device)) {}

  /// The device that holds the model and its batches.
  at::Device device() const { return device_; }
  /// This process's number, from 0.
  int rank() const { return rank_; }
  /// The number of processes.
  int size() const { return size_; }

 private:
  static at::Device resolve(at::Device device) {
    if (device.is_cpu()) {
      return at::kCPU;
    }
    detail::require_option(device.is_cuda(), "the device", device, "cpu or cuda");
    const auto count = static_cast<int>(torch::cuda::device_count());
    if (count == 0 || device.index() >= count) {
      throw InputError(detail::concat("the device ", device, " was asked for, but LibTorch sees ", count,
                                      " CUDA devices: choose cpu, or check the driver, CUDA_VISIBLE_DEVICES and that "
                                      "LibTorch is a CUDA build"));
    }
    return device.has_index() ? device : c10::impl::VirtualGuardImpl(at::kCUDA).getDevice();
  }

  at::Device device_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace etude
