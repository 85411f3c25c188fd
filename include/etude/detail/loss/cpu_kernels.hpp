// The losses' inner loops, compiled for each of several instruction sets whatever the compiler's flags are.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <new>
#include <numbers>

namespace etude::detail::loss {

/// A log-probability below this counts as minus infinity, and a loss above its negative as infinity.
inline constexpr float kLeastLogProb = -1e8F;
inline constexpr float kHuge = std::numeric_limits<float>::max();
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
/// The exponent that stands for a probability of 0. Two of them can be added.
inline constexpr std::int32_t kZeroExponent = -(1 << 29);

/// An array that is reached without a call, which a build that does not optimise would not inline.
template <class T>
struct Buffer {
  explicit Buffer(std::int64_t size) : data(new (kAlignment) T[size]) {}
  Buffer(std::int64_t size, T value) : Buffer(size) { std::fill_n(data, size, value); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { ::operator delete[](data, kAlignment); }

  static constexpr std::align_val_t kAlignment{64};
  T* data;
};

/// One utterance's lattice.
struct LatticeTask {
  /// Log-probabilities: for CTC [frames, stride], whose column 0 is the blank's; for a transducer [frames, stride / 2,
  /// 2], with the blank's and the next token's for each context.
  const float* table;
  /// Zeros of that shape, to which the probability that an alignment takes each entry is added; or null.
  float* occupancy;
  std::int64_t stride;
  std::int64_t frames;
  std::int64_t tokens;
  /// For CTC, each token's column.
  const std::int64_t* labels;
};

struct Matrix {
  const float* data;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

/// c = start + a b, where a is [rows, depth] and b is [depth, columns].
struct Product {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  /// One of its strides is 1.
  Matrix a;
  Matrix b;
  /// Its columns are adjacent. It may be c itself, or one row with a stride of 0.
  Matrix start;
  float* c;
  std::int64_t c_stride;
};

struct CpuKernels {
  /// Turns a row of logits into probabilities, and writes the log-probabilities of `count` of its columns to `picked`.
  void (*softmax)(float* row, std::int64_t size, const std::int64_t* columns, std::int64_t count, float* picked);
  /// These give the loss, and leave the occupancy alone if that is not finite.
  float (*ctc)(const LatticeTask& task);
  float (*transducer)(const LatticeTask& task);
  void (*matmul)(const Product& product);
};

// The arithmetic stays as it is written under -ffast-math. GCC can also optimise a function in a build that does not.
#if defined(__clang__) && defined(__x86_64__)
#pragma float_control(precise, on, push)
#endif
#ifdef __clang__
#define ETUDE_OPTIMIZED
#else
#define ETUDE_OPTIMIZED gnu::optimize("O2", "no-fast-math")
#endif

// A template would not do: a function that handles wide vectors must itself be declared for their instruction set.
namespace baseline {
inline constexpr std::int64_t kLanes = 4;
#define ETUDE_KERNEL [[ETUDE_OPTIMIZED]] inline
#include "etude/detail/loss/cpu/kernels.inc"
#undef ETUDE_KERNEL
}  // namespace baseline

#ifdef __x86_64__
namespace avx2 {
inline constexpr std::int64_t kLanes = 8;
#define ETUDE_KERNEL [[gnu::target("avx2,fma"), ETUDE_OPTIMIZED]] inline
#include "etude/detail/loss/cpu/kernels.inc"  // NOLINT(readability-duplicate-include)
#undef ETUDE_KERNEL
}  // namespace avx2

namespace avx512 {
inline constexpr std::int64_t kLanes = 16;
#define ETUDE_KERNEL [[gnu::target("avx512f,avx512dq,avx512vl,avx512bw,fma"), ETUDE_OPTIMIZED]] inline
#include "etude/detail/loss/cpu/kernels.inc"  // NOLINT(readability-duplicate-include)
#undef ETUDE_KERNEL
}  // namespace avx512
#endif

#undef ETUDE_OPTIMIZED
#if defined(__clang__) && defined(__x86_64__)
#pragma float_control(pop)
#endif

}  // namespace etude::detail::loss
