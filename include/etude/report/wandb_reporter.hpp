// Starts the program that passes a run on to Weights & Biases.
#pragma once

#include <filesystem>
#include <memory>
#include <random>

#include "etude/core/helper_process.hpp"
#include "etude/core/run.hpp"
#include "etude/core/stopwatch.hpp"
#include "etude/formats/files.hpp"

namespace etude {

/// The options of WandbReporter.
struct WandbOptions {
  /// The folder of the run's JsonReporter and CheckpointPolicy.
  std::filesystem::path dir = "exp";
  /// The path of examples/wandb/follow.py, and a Python that has wandb.
  std::filesystem::path follower{};
  std::string python = "python3";
  /// Where these are empty, wandb's own settings and login apply.
  std::string project{};
  std::string team{};
  std::string name{};
  /// It goes into the follower's environment, and nowhere else.
  std::string token{};
  /// How long the end of `fit` waits for the follower, which then goes on by itself.
  double wait_seconds = 60;
  /// False turns the reporter off at run time.
  bool enabled = true;
};

/// On rank 0, runs a follower of the run's files. Its failure is a warning. List it after the JsonReporter.
class WandbReporter {
 public:
  static constexpr const char* state_name = "WandbReporter";

  explicit WandbReporter(WandbOptions options) : options_(std::move(options)) {}

  void on_fit_begin(Run& run) {
    if (!options_.enabled || run.world().rank() != 0) {
      return;
    }
    if (!run.resumed() || id_.empty()) {
      std::random_device random;
      id_ = detail::concat(&std::hex, random(), random());
    }
    try {
      start();
    } catch (const Error& error) {
      warn(run, std::string("training goes on without Weights & Biases: ") + error.what());
    }
  }

  void on_update_end(Run& run) {
    if (follower_ && since_look_.seconds() > 1) {
      look(run);
    }
  }

  void on_fit_end(Run& run) {
    if (follower_) {
      follower_->close_input();
    }
    for (const detail::Stopwatch watch; follower_ && watch.seconds() < options_.wait_seconds; look(run)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    if (std::exchange(follower_, nullptr)) {
      warn(run, "the Weights & Biases follower is still uploading, and goes on by itself");
    }
  }

  void on_fit_failure(const std::exception_ptr& /*failure*/) { follower_.reset(); }

  /// The run's id at Weights & Biases.
  State save_state() const { return id_.empty() ? State{} : State{.values = {{"id", id_}}}; }
  void load_state(const State& state) { id_ = state.values.at("id"); }

 private:
  std::filesystem::path log() const { return options_.dir / "wandb" / "follower.log"; }
  static void warn(Run& run, const std::string& message) {
    run.tell({.kind = NoticeKind::warning, .message = message});
  }

  void start() {
    if (std::error_code code; !std::filesystem::is_regular_file(options_.follower, code)) {
      throw InputError("there is no follower at '" + options_.follower.string() + "': name the path of follow.py");
    }
    std::vector<std::string> variables{"WANDB_RUN_ID=" + id_};
    for (const auto& [name, value] : {std::pair{"WANDB_PROJECT=", options_.project},
                                      {"WANDB_ENTITY=", options_.team},
                                      {"WANDB_NAME=", options_.name},
                                      {"WANDB_API_KEY=", options_.token}}) {
      if (!value.empty()) {
        variables.push_back(name + value);
      }
    }
    detail::make_folder(log().parent_path());
    const detail::File file(log(), O_WRONLY | O_CREAT | O_APPEND);
    const std::vector<std::string> command{options_.python, std::filesystem::absolute(options_.follower),
                                           std::filesystem::absolute(options_.dir)};
    follower_ = std::make_shared<detail::HelperProcess>(command, variables, file.descriptor(), file.descriptor());
  }

  void look(Run& run) {
    since_look_.lap();
    if (const std::optional<int> status = follower_->status()) {
      follower_.reset();
      if (status != 0) {
        warn(run,
             detail::concat("the Weights & Biases follower ended with status ", *status, ": see ", log().string()));
      }
    }
  }

  WandbOptions options_;
  std::string id_;
  std::shared_ptr<detail::HelperProcess> follower_;
  detail::Stopwatch since_look_;
};

}  // namespace etude
