// Saving and resuming.
#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "etude/checkpoint/keeper.hpp"
#include "etude/core/policy.hpp"

namespace etude {

/// Saves a run in the background, so that `fit` goes on from where it was after being killed at any instant.
class CheckpointPolicy {
 public:
  using category = CheckpointCategory;

  CheckpointPolicy() : CheckpointPolicy(CheckpointOptions{}) {}
  /// `probe` is for etude's own tests.
  explicit CheckpointPolicy(
      const CheckpointOptions& options, detail::StageProbe probe = [](std::string_view) {})
      : options_(detail::check(options)), probe_(std::move(probe)) {}

  const CheckpointOptions& options() const { return options_; }

  /// Locks the folder and resumes the run, for the length of one call to `fit`.
  std::unique_ptr<detail::Checkpointer> make_checkpointer(detail::Resumable& run) const {
    return std::make_unique<detail::Keeper>(run, options_, probe_);
  }

 private:
  CheckpointOptions options_;
  detail::StageProbe probe_;
};

}  // namespace etude
