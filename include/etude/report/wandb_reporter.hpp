// Starts the program that passes a run on to Weights & Biases.
#pragma once

#include <filesystem>
#include <memory>

#include "etude/core/detail/stopwatch.hpp"
#include "etude/core/run.hpp"
#include "etude/core/subprocess.hpp"
#include "etude/formats/files.hpp"

namespace etude {

/// The options of WandbReporter.
struct WandbOptions {
  /// The folder of the run's JsonReporter and CheckpointPolicy.
  std::filesystem::path dir = "exp";
  /// The path of examples/wandb/follow.py.
  std::filesystem::path follower{};
  /// A Python that has wandb.
  std::string python = "python3";
  /// The project. Where `project`, `team` or `name` is empty, wandb's own settings and login apply.
  std::string project{};
  /// The team, which wandb calls the entity.
  std::string team{};
  /// The run's name.
  std::string name{};
  /// The API key, which goes into the follower's environment, and nowhere else.
  std::string token{};
  /// How long the end of `fit` waits for the follower, which then goes on by itself.
  double wait_seconds = 60;
  /// False turns the reporter off at run time.
  bool enabled = true;
  /// Also upload the run's weights-only files.
  bool log_model = false;
};

/// On rank 0, runs a follower of the run's files. The follower's failure is a warning. List this reporter after the
/// JsonReporter.
class WandbReporter {
 public:
  /// The name of the reporter's state in a checkpoint.
  static constexpr const char* state_name = "WandbReporter";

  /// Starts nothing until a run begins.
  explicit WandbReporter(WandbOptions options) : options_(std::move(options)) {}

  /// Starts the follower, on rank 0.
  void on_fit_begin(Run& run);
  /// Warns once if the follower has failed.
  void on_update_end(Run& run);
  /// Waits up to `wait_seconds` for the follower.
  void on_fit_end(Run& run);

  /// Ends the follower.
  void on_fit_failure(const std::exception_ptr& /*failure*/) { follower_.reset(); }

  /// The run's id at Weights & Biases.
  State save_state() const { return id_.empty() ? State{} : State{.values = {{"id", id_}}}; }
  /// Restores the state that `save_state` gave.
  void load_state(const State& state) { id_ = state.values.at("id"); }

 private:
  std::filesystem::path log() const { return options_.dir / "wandb" / "follower.log"; }
  static void warn(Run& run, const std::string& message);
  void start();
  void look(Run& run);

  WandbOptions options_;
  std::string id_;
  std::shared_ptr<Subprocess> follower_;
  detail::Stopwatch since_look_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/report/detail/wandb_reporter_impl.hpp"
#endif
