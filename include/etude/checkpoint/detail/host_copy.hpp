// The one extra copy of a run's state, which the writer works from while training goes on.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <sys/mman.h>

#include <cstddef>
#include <optional>
#include <utility>

#include "etude/core/detail/cuda/memory.hpp"
#include "etude/formats/detail/dtypes.hpp"
#include "etude/policy/checkpointer.hpp"

namespace etude::detail {

/// One block of memory, kept between saves: touching fresh pages would take several times as long as the copy.
class HostCopy {
 public:
  explicit HostCopy(at::Device device) : device_(device) {}
  HostCopy(const HostCopy&) = delete;
  HostCopy& operator=(const HostCopy&) = delete;
  ~HostCopy() { release(); }

  /// The state with its tensors copied. The copy is valid until the next call.
  RunState take(RunState state) {
    const torch::NoGradGuard no_grad;
    std::size_t bytes = 0;
    for_each_piece(state, [&](const std::string& name, const TensorShard& piece) {
      dtype_names(&DtypeNames::safetensors, name, piece.tensor);
      bytes += padded(piece.tensor.nbytes());
    });
    reserve(bytes);
    char* next = block_;
    for_each_piece(state, [&](const std::string& /*name*/, TensorShard& piece) {
      piece.tensor = at::from_blob(next, piece.tensor.sizes(), at::dtype(piece.tensor.dtype()))
                         .copy_(piece.tensor, /*non_blocking=*/piece.tensor.device() == device_);
      next += padded(piece.tensor.nbytes());
    });
    if (device_.is_cuda()) {
      c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).synchronize();
    }
    return state;
  }

 private:
  static std::size_t padded(std::size_t bytes) { return (bytes + 63) / 64 * 64; }

  template <class Visit>
  static void for_each_piece(RunState& state, const Visit& visit) {
    for (auto& [part, pieces] : state.parts) {
      for (auto& [name, piece] : pieces) {
        visit(name, piece);
      }
    }
  }

  void reserve(std::size_t bytes) {
    if (bytes <= size_) {
      return;
    }
    release();
    void* block = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) {
      throw Error(concat("a save needs ", bytes >> 20U, " MiB of host memory for a copy of the state: free some"));
    }
    ::madvise(block, bytes, MADV_HUGEPAGE);
    block_ = static_cast<char*>(block);
    size_ = bytes;
    if (device_.is_cuda()) {
      pinning_.emplace(block_, size_);
    }
  }

  void release() {
    pinning_.reset();
    if (block_ != nullptr) {
      ::munmap(std::exchange(block_, nullptr), std::exchange(size_, 0));
    }
  }

  at::Device device_;
  char* block_ = nullptr;
  std::size_t size_ = 0;
  std::optional<Pinning> pinning_;
};

}  // namespace etude::detail
