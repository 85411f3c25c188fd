// Saving and resuming.
#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "etude/checkpoint/detail/checked_options.hpp"
#include "etude/checkpoint/options.hpp"
#include "etude/core/policy.hpp"
#include "etude/core/run.hpp"

namespace etude {

namespace detail {

struct ProbedCheckpoints;  // the tests define it

/// A template only so that a program that never saves does not compile the manager.
template <class Lazy>
std::unique_ptr<Checkpointer> make_checkpoint_manager(Run& run, const StateAccess& state,
                                                      const CheckpointOptions& options, const StageProbe& probe);

}  // namespace detail

/// Saves a run in the background, so that `fit` goes on from where it was after being killed at any instant.
class CheckpointPolicy {
 public:
  /// A trainer has one checkpoint policy.
  using category = CheckpointCategory;

  CheckpointPolicy() : CheckpointPolicy(CheckpointOptions{}) {}
  /// Throws InputError for an option that is out of range. It touches no file until `fit`.
  explicit CheckpointPolicy(const CheckpointOptions& options) : CheckpointPolicy(options, [](std::string_view) {}) {}

  /// The options that the policy was built with.
  const CheckpointOptions& options() const { return options_; }

  /// Collective. Locks the folder and resumes the run, for the length of one call to `fit`. Throws InputError if the
  /// folder is in use or its run does not fit this one.
  template <class Lazy = void>
  std::unique_ptr<Checkpointer> make_checkpointer(Run& run, const StateAccess& state) const {
    return detail::make_checkpoint_manager<Lazy>(run, state, options_, probe_);
  }

  /// For the start of a run's report.
  std::string description() const { return "checkpoints in " + options_.dir.string(); }

 private:
  friend struct detail::ProbedCheckpoints;

  CheckpointPolicy(const CheckpointOptions& options, detail::StageProbe probe)
      : options_(detail::check(options)), probe_(std::move(probe)) {}

  CheckpointOptions options_;
  detail::StageProbe probe_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/checkpoint/detail/checkpoint_policy_impl.hpp"
#endif
