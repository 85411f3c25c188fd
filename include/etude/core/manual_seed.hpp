// Seeds a run's generator from inside the run.
#pragma once

#include <torch/cuda.h>
#include <torch/utils.h>

#include <cstdint>
#include <mutex>

#include "etude/core/detail/run_context.hpp"

namespace etude {

/// `torch::manual_seed` for a step or a callback: on the CPU it seeds the run's own generator, until the trainer seeds
/// that generator for the next batch. Outside a run, it is `torch::manual_seed`.
inline void manual_seed(std::uint64_t seed) {
  const detail::RunContext* run = detail::RunContext::current();
  if (run == nullptr || !run->generator) {
    torch::manual_seed(seed);
    return;
  }
  torch::cuda::manual_seed_all(seed);
  at::Generator generator = *run->generator;
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

}  // namespace etude
