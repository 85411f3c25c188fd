// Reads a process's place in its job from the variables that launchers set.
#pragma once

#include <unistd.h>

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "etude/core/error.hpp"

namespace etude::detail {

struct RankPlacement {
  int rank = 0;
  int size = 1;
  /// Among the ranks on this machine.
  int local_rank = 0;
  /// Where the store is, through which the ranks find each other.
  std::string address{};
  int port = 29500;
  /// Whether the launcher serves the store; otherwise rank 0 does.
  bool store_served = false;
  /// This machine's address for the other ranks; by default, its address on the route to `address`.
  std::string listen_address{};
};

/// The first name in a Slurm host list, such as "gpu[07-09,12],cpu3" or "rack[0-63]_blade[0-41]".
inline std::string first_host(std::string_view list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ',' && list[at] != ' '; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    const std::size_t close = list.find(']', at);
    const std::size_t digits = list.find_first_not_of("0123456789", at + 1) - at - 1;
    if (close == std::string_view::npos || digits == 0) {
      throw InputError(concat("cannot read Slurm's node list '", list, "': set MASTER_ADDR to the first node's name"));
    }
    host += list.substr(at + 1, digits);
    at = close;
  }
  return host;
}

class Environment {
 public:
  using Lookup = std::function<const char*(const char*)>;

  explicit Environment(Lookup lookup = [](const char* name) { return std::getenv(name); })
      : lookup_(std::move(lookup)) {}

  /// The innermost launcher wins: torchrun and mpirun may themselves run under Slurm.
  RankPlacement placement() const {
    // Job scripts for PyTorch often export WORLD_SIZE, and leave the rank to srun or mpirun.
    if (!has("RANK") && text("WORLD_SIZE") != "1") {
      if (const std::optional<RankPlacement> place = placed_by_mpi_or_slurm()) {
        if (has("WORLD_SIZE") && number("WORLD_SIZE", 1, 1 << 20) != place->size) {
          throw InputError(concat("the environment variable WORLD_SIZE is ", text("WORLD_SIZE"),
                                  ", but srun or mpirun ", "has started ", place->size,
                                  " processes: start one for each rank, or unset it"));
        }
        return *place;
      }
    }
    if (!has("RANK") && !has("WORLD_SIZE")) {
      return {};
    }
    RankPlacement place = ranks("RANK", "WORLD_SIZE", "LOCAL_RANK");
    place.store_served = text("TORCHELASTIC_USE_AGENT_STORE") == "True" || has("ETUDE_LAUNCHED");
    return located(place, nullptr, nullptr);
  }

  /// A warning, if WORLD_SIZE=1 makes separate runs of the processes that srun or mpirun has started.
  std::string overruled_launcher() const {
    for (const char* size : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
      if (text("WORLD_SIZE") == "1" && has(size) && text(size) != "1" && !has("TORCHELASTIC_RUN_ID")) {
        return concat("srun or mpirun has started ", text(size), " processes, but WORLD_SIZE is 1, so each trains ",
                      "alone: to make one job of them, unset WORLD_SIZE and RANK");
      }
    }
    return "";
  }

  bool has(const char* name) const { return name != nullptr && !text(name).empty(); }

  std::string text(const char* name) const {
    const char* value = lookup_(name);
    return value != nullptr ? value : "";
  }

  std::int64_t number(const char* name, std::int64_t low, std::int64_t high) const {
    const std::string given = text(name);
    std::int64_t value = 0;
    const auto [end, code] = std::from_chars(given.data(), given.data() + given.size(), value);
    if (code != std::errc() || end != given.data() + given.size() || value < low || value > high) {
      throw InputError(concat("the environment variable ", name, given.empty() ? " is not set" : " is '" + given + "'",
                              ": set it to a whole number from ", low, " to ", high));
    }
    return value;
  }

 private:
  static constexpr std::int64_t kMaxId = std::int64_t{1} << 32U;

  std::optional<RankPlacement> placed_by_mpi_or_slurm() const {
    if (has("OMPI_COMM_WORLD_SIZE")) {
      return located(ranks("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
                     "SLURM_JOB_NODELIST", "OMPI_COMM_WORLD_LOCAL_SIZE");
    }
    if (has("MPI_LOCALRANKID")) {  // MPICH and Intel MPI
      return located(ranks("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"), "SLURM_JOB_NODELIST", "MPI_LOCALNRANKS");
    }
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process. Only srun's tasks have a step.
    if (has("SLURM_PROCID") && (has("SLURM_STEP_NUM_TASKS") || is_slurm_step()) && !is_in_slurm_shell()) {
      const char* size = has("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
      const char* nodes = has("SLURM_STEP_NODELIST") ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST";
      return located(ranks("SLURM_PROCID", size, "SLURM_LOCALID"), nodes, nullptr);
    }
    return std::nullopt;
  }

  /// Whether this program was typed into the shell of `srun --pty`, which only task 0 has. An srun that is typed there
  /// passes SLURM_PTY_PORT on to its own tasks, but gives them no terminal.
  bool is_in_slurm_shell() const {
    const std::string task = text("SLURM_TASK_PID");
    if (!has("SLURM_PTY_PORT") || text("SLURM_PROCID") != "0" || task == std::to_string(::getpid())) {
      return false;
    }
    std::error_code unknown;
    const std::string input = std::filesystem::read_symlink("/proc/" + task + "/fd/0", unknown);
    if (unknown) {  // as in a container
      return task.empty() || ::isatty(STDIN_FILENO) == 1;
    }
    return input.starts_with("/dev/pts/") && !runs_script(task);
  }

  /// Whether the process is a shell or a Python that was given something to run, which the other tasks then run too.
  static bool runs_script(const std::string& process) {
    std::ifstream words("/proc/" + process + "/cmdline");
    std::string word;
    std::getline(words, word, '\0');
    const std::string program = std::filesystem::path(word).filename();
    while ((program.ends_with("sh") || program.starts_with("python")) && std::getline(words, word, '\0')) {
      if (!word.starts_with('-')) {
        return true;
      }
    }
    return false;
  }

  /// The highest numbers stand for the batch script and the interactive shell.
  bool is_slurm_step() const { return has("SLURM_STEP_ID") && number("SLURM_STEP_ID", 0, kMaxId) < kMaxId - 16; }

  RankPlacement ranks(const char* rank, const char* size, const char* local_rank) const {
    RankPlacement place{.size = static_cast<int>(number(size, 1, 1 << 20))};
    place.rank = place.size > 1 || has(rank) ? static_cast<int>(number(rank, 0, place.size - 1)) : 0;
    place.local_rank = has(local_rank) ? static_cast<int>(number(local_rank, 0, 1 << 20)) : place.rank;
    return place;
  }

  RankPlacement located(RankPlacement place, const char* node_list, const char* local_size) const {
    if (place.size == 1) {
      return place;
    }
    place.listen_address = text("ETUDE_LISTEN_ADDR");
    if (has("MASTER_ADDR")) {
      place.address = text("MASTER_ADDR");
    } else if (has(local_size) && number(local_size, 1, place.size) == place.size) {
      place.address = "127.0.0.1";
    } else if (has(node_list)) {
      place.address = first_host(text(node_list));
    } else {
      throw InputError("the environment variable MASTER_ADDR is not set: set it to the machine that runs rank 0");
    }
    if (has("MASTER_PORT")) {
      place.port = static_cast<int>(number("MASTER_PORT", 1, 65535));
    } else if (!has("MASTER_ADDR") && has("OMPI_COMM_WORLD_SIZE") && has("PMIX_NAMESPACE")) {
      place.port = static_cast<int>(20000 + (std::hash<std::string>{}(text("PMIX_NAMESPACE")) % 10000));  // its job
    } else if (has("SLURM_JOB_ID")) {
      // Jobs and steps that share a node must not share a port. The range is below the kernel's ephemeral ports.
      const std::int64_t step = is_slurm_step() ? number("SLURM_STEP_ID", 0, kMaxId) : 0;
      place.port = static_cast<int>(20000 + (((number("SLURM_JOB_ID", 0, kMaxId) * 37) + step) % 10000));
    }
    return place;
  }

  Lookup lookup_;
};

}  // namespace etude::detail
