// Counts the memory that tensors hold on the CPU.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace support {

/// An allocator in the place of LibTorch's own. It sees only the tensors that are made after `install`.
class TensorBytes final : public c10::Allocator {
 public:
  static TensorBytes& install() {
    c10::SetCPUAllocator(&only(), /*priority=*/1);
    return only();
  }

  std::int64_t held() const { return held_; }
  /// The most that has been held since the last call.
  std::int64_t take_peak() { return peak_.exchange(held_); }

  c10::DataPtr allocate(std::size_t bytes) override {
    auto* start = static_cast<char*>(c10::alloc_cpu(bytes + kHeader));
    *reinterpret_cast<std::int64_t*>(start) = static_cast<std::int64_t>(bytes);
    const std::int64_t now = held_ += static_cast<std::int64_t>(bytes);
    for (std::int64_t peak = peak_; now > peak && !peak_.compare_exchange_weak(peak, now);) {
    }
    return {start + kHeader, start + kHeader, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static constexpr std::size_t kHeader = 64;  // which holds the size, and keeps the alignment

  static TensorBytes& only() {
    static auto* const counter = new TensorBytes;  // tensors may outlive any destructor
    return *counter;
  }

  static void release(void* data) {
    char* start = static_cast<char*>(data) - kHeader;
    only().held_ -= *reinterpret_cast<std::int64_t*>(start);
    c10::free_cpu(start);
  }

  std::atomic<std::int64_t> held_ = 0;
  std::atomic<std::int64_t> peak_ = 0;
};

}  // namespace support
