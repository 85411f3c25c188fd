// Notices a `torch::manual_seed` that was meant for the run, whose own generator that call does not reach.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>
#include <mutex>
#include <optional>

#include "etude/core/detail/run_context.hpp"
#include "etude/loop/metrics/rank_zero_logger.hpp"

namespace etude::detail {

/// Such a call leaves the process's generator with a seed from which nothing draws. LibTorch does not record which
/// thread has made the call, so the run can neither take the seed over nor fail.
class SeedWatch {
 public:
  /// Warns once.
  void check(RankZeroLogger& logger) {
    const RunContext* run = RunContext::current();
    if (told_ || run == nullptr || !run->generator) {
      return;
    }
    const std::optional<std::uint64_t> seed = unused_seed();
    told_ = seed && seed != before_;
    before_ = seed;
    if (told_) {
      logger.warn(
          "torch::manual_seed was called during the run, and does not reach the run's own generator: in a step or a "
          "callback, call etude::manual_seed instead");
    }
  }

 private:
  static std::optional<std::uint64_t> unused_seed() {
    // LibTorch makes the generator at its first use, under a guard that ThreadSanitizer sees only in this form.
    static const at::Generator& of_process = at::detail::getDefaultCPUGenerator();
    at::Generator generator = of_process;
    const std::scoped_lock lock(generator.mutex());
    const at::mt19937_data_pod state = generator.get<at::CPUGeneratorImpl>()->engine().data();
    return state.next_ == 0 ? std::optional(state.seed_) : std::nullopt;
  }

  std::optional<std::uint64_t> before_ = unused_seed();
  bool told_ = false;
};

}  // namespace etude::detail
