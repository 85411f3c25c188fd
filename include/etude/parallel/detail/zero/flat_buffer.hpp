// A flat buffer whose memory can come and go while views of it stay valid.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <torch/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace etude::detail {

/// The weights that a flat buffer has replaced leave holes in malloc's heap. The holes are too small for the next
/// buffer, and would stay resident.
inline void return_freed_pages() {
#ifdef __GLIBC__
  ::malloc_trim(0);
#endif
}

class FlatBuffer {
 public:
  FlatBuffer() = default;
  FlatBuffer(std::int64_t length, const at::TensorOptions& options) : whole_(at::empty({length}, options)) {}

  /// Views may be taken only while the memory is present.
  const at::Tensor& whole() const { return whole_; }
  bool present() const { return storage()->nbytes() > 0; }

  /// The content is arbitrary.
  void allocate() const {
    if (!present()) {
      storage()->set_data_ptr_noswap(block_of(*storage()->allocator(), whole_.nbytes()));
      storage()->set_nbytes(whole_.nbytes());
    }
  }

  void release() const {
    storage()->set_data_ptr_noswap(c10::DataPtr(nullptr, storage()->device()));
    storage()->set_nbytes(0);
  }

  c10::StorageImpl* storage() const { return whole_.storage().unsafeGetStorageImpl(); }

 private:
  static constexpr std::size_t kLeastMapped = std::size_t{1} << 20U;

  /// In malloc's heap, activations would split each block that is freed, and the heap would grow to several times
  /// the memory in use. So a large block is mapped, unless a GPU or the host program has an allocator of its own.
  static c10::DataPtr block_of(c10::Allocator& allocator, std::size_t bytes) {
    if (&allocator != c10::GetDefaultCPUAllocator() || bytes < kLeastMapped) {
      return allocator.allocate(bytes);
    }
    void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) {
      return allocator.allocate(bytes);  // which reports a lack of memory as the loop expects
    }
    ::madvise(pages, bytes, MADV_HUGEPAGE);
    using Mapping = std::span<char>;
    const auto unmap = +[](void* context) {
      const std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(context));
      ::munmap(mapping->data(), mapping->size());
    };
    return {pages, std::make_unique<Mapping>(static_cast<char*>(pages), bytes).release(), unmap, at::kCPU};
  }

  at::Tensor whole_;
};

}  // namespace etude::detail
