// Where a process trains.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/cuda.h>
#include <torch/types.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "etude/core/detail/comm_backend.hpp"
#include "etude/core/error.hpp"

namespace etude {

namespace detail {
struct WorldAccess;
}

/// How to join a job.
struct JoinOptions {
  /// By default the GPU with this rank's number on its machine, or the CPU if there is none.
  std::optional<at::Device> device{};
  /// How long a rank waits for the others before the job fails. By default ETUDE_TIMEOUT, or else 600.
  std::optional<double> timeout_seconds{};
};

/// This process's device, and its place among the ranks of the job.
class World {
 public:
  /// One process, on the current CUDA device where there is one, else on the CPU.
  World() : World(torch::cuda::is_available() ? at::kCUDA : at::kCPU) {}

  /// One process on the given device. Throws InputError if there is no such device.
  explicit World(at::Device device) : device_(resolve(device)) {}

  /// Joins the job that torchrun, srun, mpirun or `launch` has started, or that RANK, WORLD_SIZE, MASTER_ADDR and
  /// MASTER_PORT describe. With none of them, this process is alone. Later calls give the same World. Collective on the
  /// first call. Throws InputError for a bad variable, and Error if the ranks do not find each other in time.
  static World from_env(const JoinOptions& options = {});  // it needs parallel/join.hpp

  /// The device that holds the model and its batches.
  at::Device device() const { return device_; }
  /// This process's number, from 0.
  int rank() const { return rank_; }
  /// The number of processes.
  int size() const { return size_; }

 private:
  friend struct detail::WorldAccess;

  World(at::Device device, int rank, int size, std::shared_ptr<detail::CommBackend> backend)
      : device_(device), rank_(rank), size_(size), backend_(std::move(backend)) {}

  static at::Device resolve(at::Device device) {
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

  at::Device device_;
  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<detail::CommBackend> backend_;
  std::string warning_;
};

}  // namespace etude

#include "etude/core/detail/world_access.hpp"
