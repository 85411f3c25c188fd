// Runs a function on several ranks, which are real processes on loopback.
#pragma once

#include <deque>
#include <etude/testing.hpp>

#include "support/child.hpp"
#include "support/device.hpp"
#include "support/saving.hpp"

namespace testing {

using nlohmann::json;

/// The ranks of one job, each of which ends with an outcome as ChildProgram gives it.
class Job {
 public:
  /// With `first_serves`, rank 0 serves the store, as under Slurm or mpirun.
  Job(const std::vector<std::string>& command, int ranks, int timeout = 60, bool first_serves = false) : job_(ranks) {
    using etude::detail::concat;
    std::vector<std::vector<std::string>> environments;
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<std::string>& variables = environments.emplace_back(job_->environment(rank));
      // With a host id each, NCCL lets the ranks share one GPU.
      variables.insert(variables.end(), {concat("ETUDE_TIMEOUT=", timeout), concat("NCCL_HOSTID=", rank),
                                         "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=500"});
      if (first_serves) {
        variables.insert(variables.end(), {"ETUDE_LAUNCHED=", "TORCHELASTIC_USE_AGENT_STORE="});
      }
    }
    if (first_serves) {
      job_.reset();
    }
    for (const std::vector<std::string>& variables : environments) {
      processes_.emplace_back(command, variables);
    }
  }

  support::Process& operator[](int rank) { return processes_.at(rank); }
  json outcome(int rank) { return ChildProgram::outcome(processes_.at(rank), 200); }

  /// What each rank gave; none may have failed.
  std::vector<json> results() {
    std::vector<json> all;
    for (int rank = 0; rank < std::ssize(processes_); ++rank) {
      const json ended = outcome(rank);
      INFO("rank " << rank << ": " << ended.value("error", "") << ended["output"].get<std::string>());
      REQUIRE(ended["status"] == 0);
      all.push_back(ended["result"]);
    }
    return all;
  }

 private:
  std::optional<etude::testing::LocalJob> job_;
  std::deque<support::Process> processes_;
};

/// What a rank's function is given.
struct Rank {
  etude::World world;
  json job;
  /// Shared by all ranks.
  fs::path dir;
  mutable int runs = 0;

  int number() const { return world.rank(); }

  /// "ddp", "zero1", "zero2", "zero3", "fsdp", "grad_op" or "hybrid", with buckets and units small enough to be many.
  etude::AnyParallelPolicy policy(const std::string& name, json options = json::object()) const {
    options["bucket_mb"] = options.value("bucket_mb", 2e-4);
    if (name == "ddp") {
      return etude::DdpPolicy(world, options.get<etude::DdpOptions>());
    }
    options["units"] = options.value("units", json{{"max_parameters", job.value("unit", 40)}});
    if (name.starts_with("zero")) {
      options["stage"] = name.back() - '0';
      return etude::DeepSpeedLikePolicy(world, options.get<etude::DeepSpeedOptions>());
    }
    if (name == "hybrid") {
      options.update({{"strategy", "hybrid_shard"}, {"group_size", world.size() / 2}});
    } else if (name == "grad_op") {
      options["strategy"] = "shard_grad_op";
    }
    return etude::FsdpPolicy(world, options.get<etude::FsdpOptions>());
  }

  /// For a run under plain SGD, in a folder of its own unless one is named.
  SavingRig rig(const std::string& name, const json& options = json::object(), const std::string& folder = "") const {
    return {.saving = {.dir = dir / (folder.empty() ? std::to_string(++runs) : folder), .retry_seconds = 0},
            .optimizer = etude::Sgd{{.lr = 0.1}},
            .scheduler = etude::ConstantLr{},
            .parallel = policy(name, options)};
  }
};

inline const std::vector<std::string> kPolicies{"ddp", "zero1", "zero2", "zero3"};

/// Define one at namespace scope. The ranks are on the CPU, or on the GPU if ETUDE_TEST_DEVICE is cuda.
class RankProgram {
 public:
  using Main = std::function<json(const Rank&)>;

  RankProgram(const std::string& name, const Main& main)
      : main_(main), child_(name, [main](const json& given) {
          return main({etude::World::from_env({.device = chosen_device()}), given["job"], given["dir"]});
        }) {}

  /// A main that runs this function once for each name in the job's "policies", and gives the results by name.
  static Main for_each_policy(const std::function<json(const Rank&, const std::string&)>& main) {
    return [main](const Rank& rank) {
      json results;
      for (const std::string& name : rank.job.value("policies", kPolicies)) {
        results[name] = main(rank, name);
      }
      return results;
    };
  }

  std::vector<std::string> command(const fs::path& dir, const json& job = json::object()) const {
    return child_.command({{"job", job}, {"dir", dir}});
  }

  std::vector<json> run(int ranks, const json& job = json::object(), const fs::path& dir = "") const {
    const TempDir fresh;
    return Job(command(dir.empty() ? fresh.path() : dir, job), ranks).results();
  }

  /// The same in this process, with no other rank.
  json alone(json job = json::object(), const fs::path& dir = "") const {
    const TempDir fresh;
    job["policies"] = {"ddp"};
    const json result = main_({etude::World(chosen_device()), job, dir.empty() ? fresh.path() : dir});
    return result.contains("ddp") ? result["ddp"] : result;
  }

 private:
  Main main_;
  ChildProgram child_;
};

inline json listed(const etude::NamedTensors& tensors) {
  std::vector<double> values;
  for (const auto& [name, tensor] : tensors) {
    const Tensor flat = tensor.detach().cpu().to(torch::kDouble).contiguous();
    values.insert(values.end(), flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel());
  }
  return values;
}

template <class Module>
json weights_of(const Module& module) {
  return listed(etude::ModuleView(module).parameters());
}

/// The largest difference between two such lists.
inline double distance(const json& a, const json& b) {
  REQUIRE(a.size() == b.size());
  REQUIRE(!a.empty());
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    largest = std::max(largest,
                       a[i].is_number() && b[i].is_number() ? std::abs(a[i].get<double>() - b[i].get<double>()) : kInf);
  }
  return largest;
}

/// Calls `check(result)` on each policy's result, once it is known that all ranks gave the same.
inline void for_each_result(const std::vector<json>& ranks, const std::function<void(const json&)>& check) {
  REQUIRE(!ranks.front().empty());
  for (const auto& item : ranks.front().items()) {
    INFO("under " << item.key() << " on " << ranks.size() << " ranks");
    for (const json& rank : ranks) {
      CHECK((rank[item.key()] == item.value()));
    }
    check(item.value());
  }
}

}  // namespace testing
