// Starts the ranks of a job on this machine, with no Python or other launcher.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "etude/core/helper_process.hpp"
#include "etude/core/signals.hpp"
#include "etude/core/stopwatch.hpp"
#include "etude/parallel/environment.hpp"
#include "etude/parallel/store.hpp"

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
  /// That of the first rank to fail, or 128 plus the signal that ended it; else 75 if any was preempted; else 0.
  int status = 0;
  /// Which rank that was, and how it ended; empty unless one failed.
  std::string failure{};
};

namespace detail {

/// The ranks' processes. None outlives this, or the thread that made it.
class Brood {
 public:
  Brood() = default;
  Brood(const Brood&) = delete;
  Brood& operator=(const Brood&) = delete;
  ~Brood() {
    signal(SIGKILL);
    for (const auto& [pid, rank] : ranks_) {
      ::waitpid(pid, nullptr, 0);
    }
  }

  bool empty() const { return ranks_.empty(); }

  void start(int rank, std::vector<std::string> command, std::vector<std::string> environment) {
    const std::vector<char*> arguments = pointers_to(command);
    const std::vector<char*> variables = pointers_to(environment);
    const pid_t parent = ::getpid();
    const pid_t pid = ::fork();
    if (pid == 0) {
      // The parent has threads, so nothing here may allocate.
      if (::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && ::getppid() == parent) {
        ::execve(arguments[0], arguments.data(), variables.data());
      }
      ::_exit(127);
    }
    if (pid < 0) {
      throw Error(concat("cannot start rank ", rank, ": ", std::generic_category().message(errno)));
    }
    ranks_[pid] = rank;
  }

  void signal(int number) const {
    for (const auto& [pid, rank] : ranks_) {
      ::kill(pid, number);
    }
  }

  /// A rank that has ended, if one has.
  std::optional<LaunchResult> reap() {
    for (const auto& entry : ranks_) {
      const auto [pid, rank] = entry;
      int status = 0;
      const pid_t ended = ::waitpid(pid, &status, WNOHANG);
      if (ended == 0) {
        continue;
      }
      ranks_.erase(pid);
      if (ended < 0) {
        return LaunchResult{1, concat("rank ", rank, " has ended, but SIGCHLD is ignored, so how is not known")};
      }
      return LaunchResult{exit_status(status), WIFEXITED(status)
                                                   ? concat("rank ", rank, " exited with status ", WEXITSTATUS(status))
                                                   : concat("rank ", rank, " was ended by signal ", WTERMSIG(status))};
    }
    return std::nullopt;
  }

 private:
  std::map<pid_t, int> ranks_;
};

inline std::vector<std::string> environment_of_rank(int rank, int nproc, int port) {
  std::vector<std::string> variables{concat("RANK=", rank),
                                     concat("LOCAL_RANK=", rank),
                                     concat("WORLD_SIZE=", nproc),
                                     concat("LOCAL_WORLD_SIZE=", nproc),
                                     "MASTER_ADDR=127.0.0.1",
                                     concat("MASTER_PORT=", port),
                                     "GLOO_SOCKET_IFNAME=lo",
                                     "NCCL_SOCKET_IFNAME=lo",
                                     "ETUDE_LAUNCHED=1"};
  if (!Environment().has("OMP_NUM_THREADS")) {
    variables.push_back(concat("OMP_NUM_THREADS=", std::max(1U, std::thread::hardware_concurrency() / nproc)));
  }
  return over_environment(std::move(variables));
}

}  // namespace detail

/// Whether this process is a rank that `launch` started.
inline bool is_launched() { return detail::Environment().has("ETUDE_LAUNCHED"); }

/// Runs `nproc` copies of a command, which join with `World::from_env()`, and waits for them. It listens on loopback
/// only, passes SIGTERM, SIGINT and SIGUSR1 on, and ends all ranks when one fails or when it is itself killed.
inline LaunchResult launch(const LaunchOptions& options) {
  constexpr int preempted = 75;
  detail::require_option(options.nproc >= 1 && options.nproc <= 4096, "nproc", options.nproc, "from 1 to 4096");
  if (options.command.empty() || ::access(options.command[0].c_str(), X_OK) != 0) {
    throw InputError("launch needs the path of a program, but was given '" + detail::list_of(options.command, 1) + "'");
  }
  if (detail::Environment().placement().size > 1) {
    throw InputError(
        "another launcher has started this process as a rank, so it cannot start ranks too: leave nproc out");
  }
  const detail::SignalWatch signals;
  const auto store = detail::open_store("127.0.0.1", 0, /*serve=*/true, /*timeout=*/60);
  detail::Brood brood;
  for (int rank = 0; rank < options.nproc; ++rank) {
    brood.start(rank, options.command, detail::environment_of_rank(rank, options.nproc, store->getPort()));
  }
  LaunchResult result;
  detail::Stopwatch since_failure;
  while (!brood.empty() && (result.failure.empty() || since_failure.seconds() < options.grace_seconds)) {
    if (const int signal = detail::SignalWatch::take(); signal != 0) {
      brood.signal(signal);
    }
    const std::optional<LaunchResult> ended = brood.reap();
    if (!ended) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    } else if (result.failure.empty() && ended->status != 0) {
      result = ended->status == preempted ? LaunchResult{preempted} : *ended;
      since_failure.lap();
    }
  }
  return result;
}

/// This program's own command, from `main`'s arguments, for launching copies of itself.
inline std::vector<std::string> own_command(int argc, const char* const* argv) {
  std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe")};
  command.insert(command.end(), argv + std::min(argc, 1), argv + argc);
  return command;
}

}  // namespace etude
