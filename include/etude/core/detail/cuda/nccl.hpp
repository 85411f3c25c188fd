// c10d's NCCL backend, where this LibTorch and its headers have one.
#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "etude/core/error.hpp"

#if ETUDE_HAS_CUDA && __has_include(<nccl.h>)
#define ETUDE_HAS_NCCL 1
#ifndef USE_C10D_NCCL
#define USE_C10D_NCCL
#endif
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#else
#define ETUDE_HAS_NCCL 0
#endif

namespace etude::detail {

inline bool is_nccl(const c10d::Backend& backend) { return backend.getBackendName() == "nccl"; }

inline c10::intrusive_ptr<c10d::Backend> make_nccl([[maybe_unused]] const c10::intrusive_ptr<c10d::Store>& store,
                                                   [[maybe_unused]] int rank, [[maybe_unused]] int size,
                                                   [[maybe_unused]] std::chrono::milliseconds timeout) {
#if ETUDE_HAS_NCCL
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  auto group = c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size, options);
  // By default, LibTorch's watchdog ends the process on a failed collective, before etude's can name the rank. Only
  // the environment offers that setting, and this is a library.
  struct Access : c10d::ProcessGroupNCCL {
    static auto error_handling() { return &Access::asyncErrorHandling_; }
  };
  (*group).*Access::error_handling() = c10d::NoHandling;
  return group;
#else
  throw InputError(
      "several ranks on GPUs need NCCL, but this program was compiled without it: put nccl.h and the CUDA Toolkit's "
      "headers on the include path, or train on the CPU");
#endif
}

/// Ends the kernels that wait for a rank that will never come, which would otherwise keep the process from exiting.
inline void abort_nccl([[maybe_unused]] c10d::Backend& backend) {
#if ETUDE_HAS_NCCL
  if (auto* nccl = dynamic_cast<c10d::ProcessGroupNCCL*>(&backend)) {
    nccl->abort();
  }
#endif
}

}  // namespace etude::detail
