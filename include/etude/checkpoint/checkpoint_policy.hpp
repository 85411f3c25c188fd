// Saving and resuming.
#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "etude/checkpoint/keeper.hpp"
#include "etude/core/policy.hpp"

namespace etude {

namespace detail {
struct ProbedCheckpoints;  // the tests define it
}

/// Saves a run in the background, so that `fit` goes on from where it was after being killed at any instant.
class CheckpointPolicy {
 public:
  using category = CheckpointCategory;

  CheckpointPolicy() : CheckpointPolicy(CheckpointOptions{}) {}
  explicit CheckpointPolicy(const CheckpointOptions& options) : CheckpointPolicy(options, [](std::string_view) {}) {}

  const CheckpointOptions& options() const { return options_; }

  /// Locks the folder and resumes the run, for the length of one call to `fit`.
  template <class Keeper = detail::Keeper<>>
  std::unique_ptr<detail::Checkpointer> make_checkpointer(detail::Resumable& run,
                                                          const detail::StateAccess& state) const {
    return std::make_unique<Keeper>(run, state, options_, probe_);
  }

 private:
  friend struct detail::ProbedCheckpoints;

  CheckpointPolicy(const CheckpointOptions& options, detail::StageProbe probe)
      : options_(detail::check(options)), probe_(std::move(probe)) {}

  CheckpointOptions options_;
  detail::StageProbe probe_;
};

}  // namespace etude
