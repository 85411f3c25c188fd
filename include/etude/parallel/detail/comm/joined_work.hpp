// Several of Gloo's collectives, which are waited for as one.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "etude/parallel/detail/comm/watchdog.hpp"

namespace etude::detail {

/// Ends when all of its parts have ended, or as soon as any part has failed.
class JoinedWork final : public c10d::Work {
 public:
  explicit JoinedWork(std::vector<WorkPtr> parts) : parts_(std::move(parts)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    return std::ranges::all_of(parts_, [&](const WorkPtr& part) { return part->wait(timeout); });
  }

  bool isCompleted() override {
    return !isSuccess() || std::ranges::all_of(parts_, [](const WorkPtr& part) { return part->isCompleted(); });
  }

  bool isSuccess() const override {
    return std::ranges::all_of(parts_, [](const WorkPtr& part) { return part->isSuccess(); });
  }

 private:
  std::vector<WorkPtr> parts_;
};

}  // namespace etude::detail
