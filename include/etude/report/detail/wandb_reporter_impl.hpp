// The definitions for etude/report/wandb_reporter.hpp.
#pragma once

#include <random>

#include "etude/report/wandb_reporter.hpp"

namespace etude {

ETUDE_INLINE void WandbReporter::on_fit_begin(Run& run) {
  if (run.branched()) {  // the old run has rows for the updates to come, and Weights & Biases cannot take rows back
    id_.clear();
  }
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

ETUDE_INLINE void WandbReporter::on_update_end(Run& run) {
  if (follower_ && since_look_.seconds() > 1) {
    look(run);
  }
}

ETUDE_INLINE void WandbReporter::on_fit_end(Run& run) {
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

ETUDE_INLINE void WandbReporter::warn(Run& run, const std::string& message) {
  run.tell({.kind = NoticeKind::warning, .message = message});
}

ETUDE_INLINE void WandbReporter::start() {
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
  std::vector<std::string> command{options_.python, std::filesystem::absolute(options_.follower),
                                   std::filesystem::absolute(options_.dir)};
  if (options_.log_model) {
    command.emplace_back("--log-model");
  }
  follower_ = std::make_shared<Subprocess>(
      command, SubprocessOptions{variables, file.descriptor(), file.descriptor(), /*detached=*/true});
}

ETUDE_INLINE void WandbReporter::look(Run& run) {
  since_look_.lap();
  if (const std::optional<int> status = follower_->status()) {
    follower_.reset();
    if (status != 0) {
      warn(run, detail::concat("the Weights & Biases follower ended with status ", *status, ": see ", log().string()));
    }
  }
}

}  // namespace etude
