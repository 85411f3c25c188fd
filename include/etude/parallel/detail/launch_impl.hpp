// The definitions for etude/parallel/launch.hpp.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <optional>
#include <thread>

#include "etude/core/detail/signals.hpp"
#include "etude/core/detail/stopwatch.hpp"
#include "etude/core/version.hpp"
#include "etude/parallel/detail/comm/environment.hpp"
#include "etude/parallel/detail/comm/store.hpp"
#include "etude/parallel/detail/comm/worker_processes.hpp"
#include "etude/parallel/launch.hpp"

namespace etude {

namespace detail {

inline std::vector<std::string> environment_of_rank(int rank, int nproc, int port) {
  std::vector<std::string> variables = variables_of_rank(rank, nproc, port);
  if (!Environment().has("OMP_NUM_THREADS")) {
    variables.push_back(concat("OMP_NUM_THREADS=", std::max(1U, std::thread::hardware_concurrency() / nproc)));
  }
  // After a failed collective, LibTorch holds further ones back for four times this, and a rank could not say why.
  if (!Environment().has("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC")) {
    variables.emplace_back("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=500");
  }
  return environment_with(variables);
}

/// A fork and an exec, since only so does a rank die with its launcher.
inline void start_rank(WorkerProcesses& workers, int rank, std::vector<std::string> command,
                       std::vector<std::string> environment) {
  // This process has threads, so nothing may allocate between the fork and the exec.
  const std::vector<char*> arguments = pointers_to(command);
  const std::vector<char*> variables = pointers_to(environment);
  workers.try_emplace(rank, [&] {
    SignalWatch::reset_in_child();
    ::execve(arguments[0], arguments.data(), variables.data());
  });
}

}  // namespace detail

ETUDE_INLINE bool is_launched() { return detail::Environment().has("ETUDE_LAUNCHED"); }

ETUDE_INLINE LaunchResult launch(const LaunchOptions& options) {
  constexpr int preempted = 75;
  detail::require_option(options.nproc >= 1 && options.nproc <= 4096, "nproc", options.nproc, "from 1 to 4096");
  if (options.command.empty() || ::access(options.command[0].c_str(), X_OK) != 0) {
    throw InputError("launch needs the path of a program, but was given '" + detail::list_of(options.command, 1) + "'");
  }
  if (detail::Environment().placement().size > 1) {
    throw InputError(
        "another launcher has started this process as a rank, so it cannot start ranks too. If it starts a process for "
        "each GPU, leave nproc out. If it starts one for each machine or pod, leave nproc out and run this program "
        "through torchrun, with --nnodes, --node-rank, --nproc-per-node and --no-python");
  }
  const detail::SignalWatch signals;
  const auto store = detail::open_store("127.0.0.1", 0, /*serve=*/true, /*timeout=*/60);
  detail::WorkerProcesses workers;
  for (int rank = 0; rank < options.nproc; ++rank) {
    detail::start_rank(workers, rank, options.command,
                       detail::environment_of_rank(rank, options.nproc, store->getPort()));
  }
  LaunchResult result;
  detail::Stopwatch since_failure;
  bool signalled = false;
  bool obeyed = false;
  while (!workers.empty() && (result.failure.empty() || since_failure.seconds() < options.grace_seconds)) {
    if (const int signal = detail::SignalWatch::take(); signal != 0) {
      detail::signal_all(workers, signal);
      signalled = true;
    }
    const std::optional<detail::EndedWorker> ended = detail::reap(workers);
    if (!ended) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      continue;
    }
    obeyed = obeyed || ended->status == preempted || detail::SignalWatch::handles(ended->status - 128);
    if (result.failure.empty() && ended->status != 0) {
      result = ended->status == preempted ? LaunchResult{preempted} : LaunchResult{ended->status, ended->how};
      since_failure.lap();
    }
  }
  detail::signal_all(workers, SIGKILL);
  // A rank that is still starting has nothing to save, and ends at once. The others may then fail without that rank.
  return obeyed && (signalled || detail::SignalWatch::signal() != 0) ? LaunchResult{preempted} : result;
}

ETUDE_INLINE std::vector<std::string> own_command(int argc, const char* const* argv) {
  std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe")};
  command.insert(command.end(), argv + std::min(argc, 1), argv + argc);
  return command;
}

}  // namespace etude
