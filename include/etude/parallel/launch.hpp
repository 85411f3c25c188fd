// Starts the ranks of a job on this machine, with no Python or other launcher.
#pragma once

#include <string>
#include <vector>

#include "etude/core/error.hpp"

namespace etude {

/// The options of `launch`.
struct LaunchOptions {
  /// The number of ranks.
  int nproc = 1;
  /// The program's path and its arguments. No shell reads them.
  std::vector<std::string> command{};
  /// When a rank has failed, the others get this long to say why and leave, and are then killed.
  double grace_seconds = 8;
};

/// How a job ended.
struct LaunchResult {
  /// The exit status of the first rank to fail, or 128 plus the signal that ended that rank; else 75 if any rank was
  /// preempted; else 0. The status is 75 too if a signal that was passed on has ended a rank which was still starting.
  int status = 0;
  /// The first rank to fail, and how it ended; empty if no rank failed.
  std::string failure{};
};

/// Whether this process is a rank that `launch` started.
bool is_launched();

/// Runs `nproc` copies of a command, which join with `World::from_env()`, and waits for them. It listens on loopback
/// only, passes SIGTERM, SIGINT and SIGUSR1 on, and ends all ranks when one fails or when it is itself killed. Throws
/// InputError for a bad option, or in a process that is one of several ranks already.
LaunchResult launch(const LaunchOptions& options);

/// This program's own command, from `main`'s arguments, for launching copies of itself.
std::vector<std::string> own_command(int argc, const char* const* argv);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/parallel/detail/launch_impl.hpp"
#endif
