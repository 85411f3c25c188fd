// The losses' kernels for one instruction set.

// clang-format off: each file uses those above it
#include "etude/kernels/detail/cpu/lanes.inc"
#include "etude/loss/detail/cpu/vectors.inc"
#include "etude/loss/detail/cpu/lattices.inc"
#include "etude/loss/detail/cpu/softmax.inc"
// clang-format on

inline constexpr CpuKernels kKernels{softmax, align<CtcLattice>, align<TransducerLattice>};
