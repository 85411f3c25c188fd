// The definitions for etude/testing/ranks.hpp.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <thread>

#include "etude/core/detail/stopwatch.hpp"
#include "etude/parallel/detail/comm/store.hpp"
#include "etude/parallel/detail/comm/worker_processes.hpp"
#include "etude/parallel/join.hpp"
#include "etude/policy/communicator.hpp"
#include "etude/testing/ranks.hpp"
#include "etude/testing/temp_dir.hpp"

namespace etude {
namespace detail {

inline void pause_briefly() { std::this_thread::sleep_for(std::chrono::milliseconds(5)); }

inline void flush_output() {
  std::cout.flush();
  std::fflush(nullptr);
}

/// A forked rank's whole life. It reads its variables from a file in `dir`, and writes its outcome to another.
inline void live_as_rank(int rank, const testing::RankFunction& function, const std::filesystem::path& dir,
                         double seconds) {
  for (const int signal : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGINT, SIGSEGV, SIGTERM}) {
    std::signal(signal, SIG_DFL);  // the test framework's handlers would report from here
  }
  at::set_num_threads(1);  // OpenMP's threads have stayed behind in the parent
  nlohmann::json outcome = nlohmann::json::object();
  try {
    while (!std::filesystem::exists(dir / "environments")) {
      pause_briefly();
    }
    const nlohmann::json environments = nlohmann::json::parse(std::ifstream(dir / "environments"));
    for (const std::string entry : environments.at(rank)) {
      ::setenv(entry.substr(0, entry.find('=')).c_str(), entry.substr(entry.find('=') + 1).c_str(), 1);
    }
    // With half of the limit, a rank that waits for another says for which, before all are killed.
    const World world =
        World::from_env({.device = at::kCPU, .timeout_seconds = std::max(seconds / 2, std::min(seconds, 5.0))});
    nlohmann::json result = function(world);
    outcome["result"] = std::move(result);
    Communicator(world).barrier(Topic::end);  // or a rank that is still at work would take this rank for dead
  } catch (const std::exception& error) {
    if (!outcome.contains("result")) {  // otherwise the barrier has only found that another rank has failed
      outcome["error"] = message_of(error);
    }
  } catch (...) {
    outcome["error"] = "it has thrown something that is no std::exception";
  }
  std::string bytes;
  nlohmann::json::to_msgpack(outcome, bytes);
  save_text(dir / concat(rank), bytes);
  flush_output();
}

}  // namespace detail

namespace testing {

ETUDE_INLINE LocalJob::LocalJob(int ranks) : ranks_(ranks) {
  const auto store = detail::open_store("127.0.0.1", 0, /*serve=*/true, 600);
  port_ = store->getPort();
  store_ = std::make_shared<detail::StorePtr>(store);
}

ETUDE_INLINE std::vector<std::string> LocalJob::environment(int rank) const {
  std::vector<std::string> variables = detail::variables_of_rank(rank, ranks_, port_);
  variables.emplace_back("TORCHELASTIC_USE_AGENT_STORE=True");
  return variables;
}

ETUDE_INLINE std::vector<RankOutcome> try_on_ranks(int ranks, const RankFunction& function, double seconds) {
  detail::require_option(ranks >= 1 && ranks <= 64, "the number of ranks", ranks, "from 1 to 64");
  detail::require_option(seconds > 0 && seconds <= 1e6, "the time limit", seconds, "positive, and at most a million");
  const TempDir dir;
  detail::flush_output();
  detail::WorkerProcesses workers;
  for (int rank = 0; rank < ranks; ++rank) {
    workers.try_emplace(rank, [&] { detail::live_as_rank(rank, function, dir.path(), seconds); });
  }
  // The store has threads, so it starts after the forks.
  const LocalJob job(ranks);
  nlohmann::json environments;
  for (int rank = 0; rank < ranks; ++rank) {
    environments.push_back(job.environment(rank));
  }
  save_text(dir / "environments", environments.dump());

  std::vector<RankOutcome> outcomes(ranks);
  for (const detail::Stopwatch watch; !workers.empty(); detail::pause_briefly()) {
    if (const auto ended = detail::reap(workers)) {
      std::ifstream file(dir / detail::concat(ended->rank), std::ios::binary);
      const nlohmann::json outcome = file ? nlohmann::json::from_msgpack(file) : nlohmann::json{{"error", ended->how}};
      outcomes[ended->rank] = {outcome.value("result", nlohmann::json()), outcome.value("error", "")};
    } else if (watch.seconds() > seconds) {
      throw CheckFailure(
          detail::concat("the ranks have run past their limit of ", seconds, " s, and have been killed"));
    }
  }
  return outcomes;
}

ETUDE_INLINE std::vector<nlohmann::json> run_on_ranks(int ranks, const RankFunction& function, double seconds) {
  std::vector<nlohmann::json> results;
  std::string failures;
  for (RankOutcome& outcome : try_on_ranks(ranks, function, seconds)) {
    if (!outcome.error.empty()) {
      failures += detail::concat(failures.empty() ? "" : "\n", "rank ", results.size(), " failed: ", outcome.error);
    }
    results.push_back(std::move(outcome.result));
  }
  if (failures.find("fork-based multiprocessing") != std::string::npos) {
    failures += "\nLibTorch cannot fork after a backward pass with a GPU in sight: set CUDA_VISIBLE_DEVICES= for tests";
  }
  if (!failures.empty()) {
    throw CheckFailure(failures);
  }
  return results;
}

}  // namespace testing
}  // namespace etude
