// The keys of dropout's masks.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <utility>

#include "etude/core/detail/run_context.hpp"
#include "etude/core/detail/scoped_value.hpp"

namespace etude::detail::kernels {

/// The trainer seeds the run's CPU generator for each batch, and `recompute` puts its state back. So a call's key
/// follows from the batch's seed and from the calls before it, on any device.
inline std::int64_t draw_key() {
  at::Generator generator = default_generator(at::kCPU);
  const std::scoped_lock lock(generator.mutex());
  return static_cast<std::int64_t>(generator.get<at::CPUGeneratorImpl>()->random64());
}

/// Fills a table on a GPU with the keys that so many calls would draw. The host does not wait.
inline void draw_keys(const at::Tensor& table) {
  const at::Tensor drawn = at::empty(table.sizes(), at::dtype(at::kLong).pinned_memory(table.is_cuda()));
  std::generate_n(drawn.data_ptr<std::int64_t>(), drawn.numel(), draw_key);
  table.copy_(drawn, /*non_blocking=*/true);
}

/// While it lives, this thread's calls take their keys from a table in turn, and draw none. A CUDA graph would freeze a
/// drawn key, but reads its table at each replay.
class KeyTable {
 public:
  /// Calls past the table's end begin at its start again.
  explicit KeyTable(at::Tensor keys) : keys_(std::move(keys)) {}

  at::Tensor next() { return keys_[calls_++ % std::max<std::int64_t>(1, keys_.size(0))]; }
  std::int64_t calls() const { return calls_; }

  static inline thread_local KeyTable* current = nullptr;

 private:
  at::Tensor keys_;
  std::int64_t calls_ = 0;
  ScopedValue<KeyTable*> in_use_{current, this};
};

}  // namespace etude::detail::kernels
