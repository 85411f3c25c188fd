// One call of dropout: its key, and its mask for the kernels and in ATen calls.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/types.h>

#include <cmath>
#include <cstdint>
#include <mutex>
#include <optional>

#include "etude/kernels/detail/tasks.hpp"

namespace etude::detail::kernels {

/// The trainer seeds the default generator for each batch, and `recompute` puts its state back. So a call's key follows
/// from the batch's seed and from the calls before it.
inline std::int64_t draw_key() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return static_cast<std::int64_t>(generator.get<at::CPUGeneratorImpl>()->random64());
}

struct Dropout {
  double p = 0;
  /// Without a key, LibTorch's own dropout draws the mask.
  std::optional<std::int64_t> key{};

  Mask mask() const {
    const auto bits = static_cast<std::uint64_t>(key.value_or(0));
    return {.key_low = static_cast<std::uint32_t>(bits),
            .key_high = static_cast<std::uint32_t>(bits >> 32U),
            .threshold = static_cast<std::uint32_t>(std::llround(p * 0x1p31)),
            .scale = p < 1 ? static_cast<float>(1 / (1 - p)) : 0};
  }

  /// The definition of `dropped` in rows/common.inc. An index counts modulo 2 ^ 32.
  at::Tensor operator()(const at::Tensor& x) const {
    if (!key) {
      return at::dropout(x, p, /*train=*/true);
    }
    const Mask own = mask();
    const auto times = [](const at::Tensor& word, std::int64_t factor, std::int64_t added) {
      const at::Tensor upper = (word * (factor >> 16)).bitwise_and(0xffff) * 0x10000;  // so that int64 never overflows
      return (upper + word * (factor & 0xffff) + added).bitwise_and(0xffffffff);
    };
    const auto mixed = [](const at::Tensor& word, int shift) {
      return word.bitwise_xor(word.bitwise_right_shift(shift));
    };
    at::Tensor hash = at::arange(x.numel(), x.options().dtype(at::kLong)).bitwise_and(0xffffffff);
    hash = times(mixed(times(hash, kHashFactor1, own.key_low), 16), kHashFactor2, own.key_high);
    hash = times(mixed(times(mixed(hash, 15), kHashFactor3, 0), 16), kHashFactor1, 0);
    const at::Tensor kept = hash.bitwise_right_shift(1).ge(std::int64_t{own.threshold}).view(x.sizes());
    return x * kept * (p < 1 ? 1 / (1 - p) : 0);
  }
};

}  // namespace etude::detail::kernels
