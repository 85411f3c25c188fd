// The processes of a job's ranks on this machine.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/detail/helper_process.hpp"
#include "etude/core/detail/signals.hpp"

namespace etude::detail {

/// What tells a rank where it belongs, in a job whose store its parent serves on loopback.
inline std::vector<std::string> variables_of_rank(int rank, int nproc, int port) {
  return {concat("RANK=", rank),
          concat("LOCAL_RANK=", rank),
          concat("WORLD_SIZE=", nproc),
          concat("LOCAL_WORLD_SIZE=", nproc),
          "MASTER_ADDR=127.0.0.1",
          concat("MASTER_PORT=", port),
          "GLOO_SOCKET_IFNAME=lo",
          "NCCL_SOCKET_IFNAME=lo",
          "ETUDE_LAUNCHED=1"};
}

struct EndedWorker {
  int rank = 0;
  /// The exit status, or 128 plus the signal that ended it; and the same in words.
  int status = 0;
  std::string how{};
};

/// No worker outlives this, or the thread that made it.
class WorkerProcesses {
 public:
  WorkerProcesses() = default;
  WorkerProcesses(const WorkerProcesses&) = delete;
  WorkerProcesses& operator=(const WorkerProcesses&) = delete;
  ~WorkerProcesses() {
    signal(SIGKILL);
    for (const auto& [pid, rank] : ranks_) {
      ::waitpid(pid, nullptr, 0);
    }
  }

  bool empty() const { return ranks_.empty(); }

  /// Runs `life` in a copy of this process, which then exits at once.
  void fork(int rank, const std::function<void()>& life) {
    const pid_t parent = ::getpid();
    const pid_t pid = ::fork();
    if (pid == 0) {
      if (::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && ::getppid() == parent) {
        [&]() noexcept { life(); }();  // an exception must not unwind into the parent's callers
      }
      ::_exit(127);
    }
    if (pid < 0) {
      throw Error(concat("cannot start rank ", rank, ": ", std::generic_category().message(errno)));
    }
    ranks_[pid] = rank;
  }

  void start(int rank, std::vector<std::string> command, std::vector<std::string> environment) {
    // This process has threads, so nothing may allocate between the fork and the exec.
    const std::vector<char*> arguments = pointers_to(command);
    const std::vector<char*> variables = pointers_to(environment);
    fork(rank, [&] {
      SignalWatch::reset_in_child();
      ::execve(arguments[0], arguments.data(), variables.data());
    });
  }

  void signal(int number) const {
    for (const auto& [pid, rank] : ranks_) {
      ::kill(pid, number);
    }
  }

  /// A rank that has ended, if one has.
  std::optional<EndedWorker> reap() {
    for (const auto& entry : ranks_) {
      const auto [pid, rank] = entry;
      int status = 0;
      const pid_t ended = ::waitpid(pid, &status, WNOHANG);
      if (ended == 0) {
        continue;
      }
      ranks_.erase(pid);
      if (ended < 0) {
        return EndedWorker{rank, 1, concat("rank ", rank, " has ended, but SIGCHLD is ignored, so how is not known")};
      }
      return EndedWorker{rank, exit_status(status),
                         WIFEXITED(status) ? concat("rank ", rank, " exited with status ", WEXITSTATUS(status))
                                           : concat("rank ", rank, " was ended by signal ", WTERMSIG(status))};
    }
    return std::nullopt;
  }

 private:
  std::map<pid_t, int> ranks_;
};

}  // namespace etude::detail
