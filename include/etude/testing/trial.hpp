// Checks a policy or a callback, by training a small model with it on several ranks.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "etude/testing/detail/trial_run.hpp"
#include "etude/testing/ranks.hpp"

namespace etude::testing {

/// How a Trial trains: one epoch of 8 updates under SGD, on batches of 1 to 9 rows. The last update has one batch, so
/// that all ranks but one have none.
struct TrialOptions {
  /// The number of processes.
  int ranks = 2;
  /// The batches in an update, on each rank.
  std::int64_t accum_grad = 2;
  /// SGD's momentum, which gives the optimizer a state to save.
  double momentum = 0.9;
  /// As in FitOptions; 0 does not clip.
  double grad_clip = 0;
  /// How far a weight may be from its value in one process.
  double tolerance = 1e-5;
  /// The update after which `check_resumes_exactly` stops, from 1 to 7.
  std::int64_t stop_after = 4;
  /// The time limit of each run.
  double seconds = 60;
};

/// Each check returns, or throws a CheckFailure. The checks that train to the end also require that all ranks then have
/// the same weights. The limits of `try_on_ranks` apply.
class Trial {
 public:
  /// `make(world)` or `make(world, dir)` is called on each rank, and returns a policy, a callback, or a `std::tuple` of
  /// them. `dir` is a folder that the ranks share, and that a resumed run gets again. If there is no parallel policy or
  /// no checkpoint policy among them, DdpPolicy or CheckpointPolicy is added.
  template <class Make>
  explicit Trial(Make make, const TrialOptions& options = {})
      : fit_([make = std::move(make)](const detail::TrialRun& run) { return detail::fit_with(make, run); }),
        options_(options) {}

  /// The weights equal the weights of a plain LibTorch loop in one process, on each update's batches joined. Throws
  /// CheckFailure otherwise.
  void check_equals_one_process() const;
  /// A run with dropout and EMA that is stopped, and resumed in new processes, ends with the very weights, buffers and
  /// callback state of an unbroken run. Throws CheckFailure otherwise.
  void check_resumes_exactly() const;
  /// A NaN in one rank's first batch skips that update on all ranks, and leaves no trace in the weights. Throws
  /// CheckFailure otherwise.
  void check_skips_nan() const;
  /// When one rank's forward throws, all ranks throw, with its message.
  void check_reports_exception() const;
  /// When one rank is killed, the others throw an error that names it. It needs two ranks or more.
  void check_reports_dead_rank() const;
  /// Runs every check that the number of ranks allows. Throws CheckFailure at the first check that fails.
  void check_all() const;

 private:
  std::function<Summary(const detail::TrialRun&)> fit_;
  TrialOptions options_;
};

}  // namespace etude::testing

#ifndef ETUDE_COMPILED
#include "etude/testing/detail/trial_impl.hpp"
#endif
