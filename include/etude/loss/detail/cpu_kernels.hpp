// The losses' inner loops, compiled for each of several instruction sets whatever the compiler's flags are.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <numbers>
#include <utility>

#include "etude/core/detail/device.hpp"
#include "etude/kernels/detail/cpu/dispatch.hpp"

namespace etude::detail::loss {

using kernels::Buffer;
using kernels::parallel_for;

/// A log-probability below this counts as minus infinity, and a loss above its negative as infinity.
inline constexpr float kLeastLogProb = -1e8F;
inline constexpr float kHuge = std::numeric_limits<float>::max();
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
/// The exponent that stands for a probability of 0. Two of them can be added.
inline constexpr std::int32_t kZeroExponent = -(1 << 29);

/// One utterance's lattice.
struct LatticeTask {
  /// Log-probabilities: for CTC [frames, stride], whose column 0 is the blank's; for a transducer [frames, stride / 2,
  /// 2], with the blank's and the next token's for each context.
  const float* table;
  /// Zeros of the table's shape, to which the probability that an alignment takes each entry is added; or null.
  float* occupancy;
  std::int64_t stride;
  std::int64_t frames;
  std::int64_t tokens;
  /// For CTC, each token's column.
  const std::int64_t* labels;
};

struct CpuKernels {
  /// Turns a row of logits into probabilities, and writes the log-probabilities of `count` of its columns to `picked`.
  void (*softmax)(float* row, std::int64_t size, const std::int64_t* columns, std::int64_t count, float* picked);
  /// These kernels return the loss, and leave the occupancy alone if the loss is not finite.
  float (*ctc)(const LatticeTask& task);
  float (*transducer)(const LatticeTask& task);
};

#define ETUDE_KERNEL_SOURCE "etude/loss/detail/cpu/kernels.inc"
#include "etude/kernels/detail/cpu/instruction_sets.inc"

/// Other devices and dtypes go through ATen's operators.
inline bool has_cpu_kernels(const at::Tensor& values) {
  return values.is_cpu() && !is_asynchronous(values.device()) && values.scalar_type() == at::kFloat;
}

inline const CpuKernels& cpu_kernels() { return ETUDE_FOR_THIS_PROCESSOR(kKernels); }

}  // namespace etude::detail::loss
