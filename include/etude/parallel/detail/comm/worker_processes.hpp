// The processes of a job's ranks on this machine.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/subprocess.hpp"

namespace etude::detail {

/// The variables that place a rank in a job whose store the rank's parent serves on loopback.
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

/// By rank.
using WorkerProcesses = std::map<int, Subprocess>;

struct EndedWorker {
  int rank = 0;
  int status = 0;
  std::string how{};
};

/// Takes out a rank that has ended, if any has.
inline std::optional<EndedWorker> reap(WorkerProcesses& workers) {
  for (auto& [rank, process] : workers) {
    if (const std::optional<int> status = process.status()) {
      EndedWorker ended{rank, *status, concat("rank ", rank, " ", process.ending())};
      workers.erase(ended.rank);
      return ended;
    }
  }
  return std::nullopt;
}

/// Signals all ranks before any is waited for.
inline void signal_all(const WorkerProcesses& workers, int number) {
  for (const auto& [rank, process] : workers) {
    process.signal(number);
  }
}

}  // namespace etude::detail
