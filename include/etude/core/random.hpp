// Randomness that follows from a seed and a place in the run, the same with every standard library.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "etude/core/error.hpp"

namespace etude {

/// A small generator (SplitMix64). The loader hands one to each batch, for its augmentation.
class Rng {
 public:
  /// Equal seeds give equal numbers.
  explicit Rng(std::uint64_t seed) : state_(seed) {}

  /// 64 random bits.
  std::uint64_t bits() {
    std::uint64_t z = state_ += 0x9e3779b97f4a7c15ULL;
    z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27U)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31U);
  }

  /// A real number in [low, high).
  double uniform(double low = 0, double high = 1) {
    return low + ((high - low) * static_cast<double>(bits() >> 11U) * 0x1p-53);
  }

  /// An integer from `low` to `high`, both included. Throws InputError if `low` is the greater.
  std::int64_t integer(std::int64_t low, std::int64_t high) {
    detail::require_option(low <= high, "Rng::integer: low", low, "at most high");
    return low + static_cast<std::int64_t>(bits() % static_cast<std::uint64_t>(high - low + 1));
  }

  /// Puts the items in a random order.
  template <class T>
  void shuffle(std::vector<T>& items) {
    for (std::size_t left = items.size(); left > 1; --left) {
      std::swap(items[left - 1], items[bits() % left]);
    }
  }

  /// A new LibTorch generator seeded from this one, for `torch::randn(shape, rng.generator())` and the like.
  at::Generator generator() { return at::detail::createCPUGenerator(bits()); }

 private:
  std::uint64_t state_;
};

}  // namespace etude

#include "etude/core/detail/seeds.hpp"
