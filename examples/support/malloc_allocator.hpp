// An allocator for the CPU's tensors under which glibc's heap stays near the size of the tensors that are in use.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>

namespace support {

/// LibTorch takes its memory from posix_memalign. glibc cuts such a block from a larger one, and lets small objects
/// have the offcuts, so a freed block is too small for the next tensor of its size. A block from malloc is used again.
class MallocAllocator final : public c10::Allocator {
 public:
  /// Takes the place of LibTorch's allocator, for the whole process. That is a program's choice, not a library's.
  static void install() {
    static auto* const only = new MallocAllocator;  // tensors may outlive any destructor
    c10::SetCPUAllocator(only, /*priority=*/1);
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) {
      return {nullptr, nullptr, release, c10::kCPU};
    }
    auto* block = static_cast<char*>(bytes <= PTRDIFF_MAX ? std::malloc(bytes + c10::gAlignment) : nullptr);
    TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr, "cannot allocate ", bytes, " bytes of memory");
    // malloc's own alignment leaves room for the block's address, just before the data.
    char* data = block + (c10::gAlignment - (reinterpret_cast<std::uintptr_t>(block) % c10::gAlignment));
    reinterpret_cast<void**>(data)[-1] = block;
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static void release(void* data) {
    if (data != nullptr) {
      std::free(static_cast<void**>(data)[-1]);
    }
  }
};

}  // namespace support
