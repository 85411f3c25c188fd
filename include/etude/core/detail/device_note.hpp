// What a GPU's kernel tells the host, which does not wait for it.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <mutex>
#include <string>

#include "etude/core/detail/run_context.hpp"
#include "etude/core/error.hpp"

namespace etude::detail {

/// A few numbers in pinned memory, to which a kernel writes, also in a CUDA graph's replay. The kernel writes them all,
/// and only if the first is unwritten.
class DeviceNote {
 public:
  using Numbers = std::array<std::int64_t, 5>;
  using Describe = std::string (*)(const Numbers&);

  static constexpr std::int64_t kUnwritten = std::numeric_limits<std::int64_t>::min();

  /// Input that the host would have refused, had it seen the values.
  static DeviceNote& bad_input();

  /// Why a training batch's loss is infinite.
  static DeviceNote& infinite_loss();

  /// The numbers' address, for any GPU. The first call allocates, so it must not be in a capture.
  std::int64_t* open(Describe describe) {
    const std::scoped_lock lock(mutex_);
    if (numbers_ == nullptr) {
      // A graph may be replayed at any time, so this memory is never freed.
      memory_ = new at::Tensor(at::empty({std::tuple_size_v<Numbers>}, at::dtype(at::kLong).pinned_memory(true)));
      numbers_ = memory_->data_ptr<std::int64_t>();
      std::fill_n(numbers_, memory_->numel(), kUnwritten);
    }
    describe_ = describe;
    return numbers_;
  }

  /// Empty unless a whole note has arrived.
  std::string take() {
    const std::scoped_lock lock(mutex_);
    volatile std::int64_t* const shared = numbers_;
    Numbers read{kUnwritten};
    if (shared != nullptr) {
      std::copy_n(shared, read.size(), read.begin());
    }
    if (std::ranges::find(read, kUnwritten) != read.end()) {
      return "";
    }
    for (std::size_t i = read.size(); i-- > 0;) {
      shared[i] = kUnwritten;
    }
    return describe_(read);
  }

 private:
  std::mutex mutex_;
  const at::Tensor* memory_ = nullptr;
  std::int64_t* numbers_ = nullptr;
  Describe describe_ = nullptr;
};

/// Each run has its own notes, so that no run is blamed for the input of another thread.
struct DeviceNotes {
  DeviceNote bad_input;
  DeviceNote infinite_loss;

  /// The notes of this thread's run, or else the process's.
  static DeviceNotes& current() {
    static DeviceNotes outside_runs;
    const RunContext* run = RunContext::current();
    return run != nullptr ? *run->notes : outside_runs;
  }
};

inline DeviceNote& DeviceNote::bad_input() { return DeviceNotes::current().bad_input; }
inline DeviceNote& DeviceNote::infinite_loss() { return DeviceNotes::current().infinite_loss; }

/// Throws InputError if a GPU has found bad input in the work that it has done so far.
inline void require_no_bad_input_on_device() {
  if (const std::string fault = DeviceNote::bad_input().take(); !fault.empty()) {
    throw InputError("the GPU has found bad input in an earlier call: " + fault);
  }
}

}  // namespace etude::detail
