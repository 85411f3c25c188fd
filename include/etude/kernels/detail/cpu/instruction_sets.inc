// Compiles the file that ETUDE_KERNEL_SOURCE names once for each instruction set, whatever the compiler's flags are,
// into the namespaces baseline, avx2 and avx512. A template would not do: a function that handles wide vectors must
// itself be declared for their instruction set.

// The arithmetic stays as it is written under -ffast-math. GCC can also optimise a function in a build that does not.
#if defined(__clang__) && defined(__x86_64__)
#pragma float_control(precise, on, push)
#endif
#ifdef __clang__
#define ETUDE_OPTIMIZED
#else
#define ETUDE_OPTIMIZED gnu::optimize("O2", "no-fast-math")
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // which g++ 12 says of its own AVX-512 header
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#define ETUDE_VECTOR_OP [[gnu::always_inline]] ETUDE_KERNEL

// NOLINTBEGIN(readability-duplicate-include)
namespace baseline {
#define ETUDE_LANES 4
#define ETUDE_KERNEL [[ETUDE_OPTIMIZED]] inline
#include ETUDE_KERNEL_SOURCE
#undef ETUDE_KERNEL
#undef ETUDE_LANES
}  // namespace baseline

#ifdef __x86_64__
namespace avx2 {
#define ETUDE_LANES 8
#define ETUDE_KERNEL [[gnu::target("avx2,fma,f16c"), ETUDE_OPTIMIZED]] inline
#include ETUDE_KERNEL_SOURCE
#undef ETUDE_KERNEL
#undef ETUDE_LANES
}  // namespace avx2

namespace avx512 {
#define ETUDE_LANES 16
#define ETUDE_KERNEL [[gnu::target("avx512f,avx512dq,avx512vl,avx512bw,fma"), ETUDE_OPTIMIZED]] inline
#include ETUDE_KERNEL_SOURCE
#undef ETUDE_KERNEL
#undef ETUDE_LANES
}  // namespace avx512
#endif
// NOLINTEND(readability-duplicate-include)

#undef ETUDE_VECTOR_OP
#undef ETUDE_OPTIMIZED
#undef ETUDE_KERNEL_SOURCE
#ifndef __clang__
#pragma GCC diagnostic pop
#elif defined(__x86_64__)
#pragma float_control(pop)
#endif
