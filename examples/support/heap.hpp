// A setting of the C library's allocator that suits training on the CPU. It is a program's to make, not a library's.
#pragma once

#if __has_include(<malloc.h>)
#include <malloc.h>
#endif

namespace support {

/// The free bytes at the heap's top that are kept, and the size from which a block is mapped apart from the heap.
inline constexpr int kTrimThreshold = 256 << 20;
inline constexpr int kMmapThreshold = 32 << 20;

/// Each step frees its activations and the next allocates them again. By default glibc hands that memory back to the
/// kernel in between, and pays for it in page faults.
inline void keep_freed_memory() {
#ifdef M_TRIM_THRESHOLD
  mallopt(M_TRIM_THRESHOLD, kTrimThreshold);
  mallopt(M_MMAP_THRESHOLD, kMmapThreshold);
#endif
}

/// The opposite, for measuring: resident memory then follows what is in use.
inline void return_freed_memory() {
#ifdef M_MMAP_THRESHOLD
  mallopt(M_MMAP_THRESHOLD, 128 << 10);
#endif
}

/// Hands what is free back to the kernel, once.
inline void trim_heap() {
#ifdef M_TRIM_THRESHOLD
  malloc_trim(0);
#endif
}

}  // namespace support
