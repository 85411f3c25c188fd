// Runs a function on several ranks, which are real processes on this machine's CPU and its loopback interface.
#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "etude/core/world.hpp"
#include "etude/testing/compare.hpp"

namespace etude::testing {

/// The code of each rank: a function of its World that returns nothing, or anything that converts to JSON.
class RankFunction : public std::function<nlohmann::json(const World&)> {
 public:
  /// From a function that takes the World, and gives JSON or nothing.
  template <std::invocable<const World&> Function>
  RankFunction(Function run)
      : function([run = std::move(run)](const World& world) -> nlohmann::json {
          if constexpr (std::is_void_v<decltype(run(world))>) {
            run(world);
            return nullptr;
          } else {
            return run(world);
          }
        }) {}
};

/// How one rank has ended.
struct RankOutcome {
  /// The value that the rank's function has returned.
  nlohmann::json result{};
  /// The message of the rank's exception, or how the rank died; empty if its function has returned.
  std::string error{};
};

/// Runs the function on each rank, and tells how each has ended. If any rank is still running after `seconds`, it kills
/// all ranks and throws a CheckFailure.
///
/// The ranks are forks of this process, with one thread each. So the function may use the caller's variables, but its
/// changes stay in its rank: the function should return or throw, and leave the test framework's assertions to the
/// caller. LibTorch cannot fork once it has run a backward pass with a GPU in sight, so set `CUDA_VISIBLE_DEVICES=` for
/// tests.
std::vector<RankOutcome> try_on_ranks(int ranks, const RankFunction& function, double seconds = 60);

/// As `try_on_ranks`, but gives each rank's result, and throws a CheckFailure that tells of each rank that has failed.
std::vector<nlohmann::json> run_on_ranks(int ranks, const RankFunction& function, double seconds = 60);

/// For ranks that a test starts as programs of their own. It serves their store on a free port while it lives.
class LocalJob {
 public:
  /// Serves a store on loopback for so many ranks, while it lives.
  explicit LocalJob(int ranks);

  /// The "NAME=value" entries with which `World::from_env`, or PyTorch, joins as this rank.
  std::vector<std::string> environment(int rank) const;

 private:
  int ranks_;
  int port_ = 0;
  std::shared_ptr<void> store_;
};

}  // namespace etude::testing

#ifndef ETUDE_COMPILED
#include "etude/testing/detail/ranks_impl.hpp"
#endif
