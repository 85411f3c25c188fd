// Chooses among the instruction sets that kernels are compiled for, and runs work on LibTorch's threads.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/Version.h>
#include <torch/types.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <new>
#include <string>

namespace etude::detail::kernels {

enum class InstructionSet : std::uint8_t { baseline, avx2, avx512 };

/// The one that LibTorch has chosen for this processor, which ATEN_CPU_CAPABILITY can lower.
inline InstructionSet instruction_set() {
  static const InstructionSet chosen = [] {
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") {
      return InstructionSet::avx512;
    }
    return capability == "AVX2" ? InstructionSet::avx2 : InstructionSet::baseline;
  }();
  return chosen;
}

template <class T>
const T& for_this_processor(const std::array<const T*, 3>& forms) {
  return *forms[static_cast<std::size_t>(instruction_set())];
}

/// One of the forms of a name that instruction_sets.inc has defined.
#ifdef __x86_64__
#define ETUDE_FOR_THIS_PROCESSOR(name) \
  kernels::for_this_processor(std::array{&baseline::name, &avx2::name, &avx512::name})
#else
#define ETUDE_FOR_THIS_PROCESSOR(name) baseline::name
#endif

/// Calls `work(i)` for each i below `count`, where each call costs about as much as `cost` elements of an operator.
/// `at::parallel_for` is inline, and would use one thread in a program that is compiled without OpenMP.
inline void parallel_for(std::int64_t count, std::int64_t cost, c10::function_ref<void(std::int64_t)> work) {
  const std::int64_t grain = 1 + (at::internal::GRAIN_SIZE / (cost + 1));
  if (count <= grain || at::get_num_threads() == 1 || at::in_parallel_region()) {
    for (std::int64_t i = 0; i < count; ++i) {
      work(i);
    }
    return;
  }
  const at::Tensor indices = at::arange(count, at::kLong);
  const auto loop = [&](char** data, const std::int64_t* /*strides*/, std::int64_t size, std::int64_t /*one*/) {
    const std::int64_t first = *reinterpret_cast<const std::int64_t*>(data[0]);
    for (std::int64_t i = first; i < first + size; ++i) {
      work(i);
    }
  };
  at::TensorIteratorConfig().add_input(indices).build().for_each(loop, grain);
}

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

}  // namespace etude::detail::kernels
