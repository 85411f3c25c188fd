// Included by cpu_kernels.hpp once for each instruction set, with kLanes and ETUDE_KERNEL defined.

#define ETUDE_VECTOR_OP [[gnu::always_inline]] ETUDE_KERNEL
#include "etude/detail/loss/cpu/vectors.inc"
// The others use those.
#include "etude/detail/loss/cpu/lattices.inc"
#include "etude/detail/loss/cpu/matmul.inc"
#include "etude/detail/loss/cpu/softmax.inc"
#undef ETUDE_VECTOR_OP

inline constexpr CpuKernels kKernels{softmax, align<CtcLattice>, align<TransducerLattice>, matmul};
