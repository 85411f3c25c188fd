// A schedule that nobody chose for this run, made to fit the run.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>

#include "etude/core/scheduler.hpp"

namespace etude::detail {

/// Goes through a schedule faster, so that its warm-up takes a tenth of a short run. The peak stays as it is, and a
/// schedule with a last step does not reach that step before the run ends.
class FittedLr {
 public:
  explicit FittedLr(AnyScheduler schedule) : schedule_(std::move(schedule)) {}

  static Cadence cadence() { return Cadence::update; }
  double rate(double base, std::int64_t step) const {
    std::int64_t position = std::llround(static_cast<double>(step) * speed_);
    if (!schedule_.last_step()) {
      // A trial of a few updates may be resumed as a long run, whose rate would fall to nearly nothing at this pace.
      position = std::min(position, std::max(step, kMostWarmups * schedule_.peak_step().value_or(0)));
    }
    return schedule_.rate(base, position);
  }
  std::optional<std::int64_t> peak_step() const { return fitted(schedule_.peak_step()); }
  std::optional<std::int64_t> last_step() const { return fitted(schedule_.last_step()); }

  void restart() { speed_ = 1; }
  void fit_to_run(std::int64_t updates) {
    const auto ratio = [](std::int64_t a, std::int64_t b) { return static_cast<double>(a) / static_cast<double>(b); };
    speed_ = ratio(schedule_.peak_step().value_or(0), std::max<std::int64_t>(updates / 10, 1));
    if (const std::optional<std::int64_t> end = schedule_.last_step()) {
      speed_ = std::min(speed_, ratio(*end, updates + 1));
    }
    speed_ = std::max(speed_, 1.0);
  }

  /// A resumed run keeps its pace, whatever its new length.
  State save_state() const { return speed_ > 1 ? State{.values = {{"speed", speed_}}} : State{}; }
  void load_state(const State& state) {
    speed_ = state.values.contains("speed") ? state.values.at("speed").get<double>() : 1;
  }

 private:
  /// How far ahead a schedule without an end may get, in lengths of its warm-up. The planned run stays within this.
  static constexpr std::int64_t kMostWarmups = 20;

  std::optional<std::int64_t> fitted(std::optional<std::int64_t> step) const {
    return step ? std::optional<std::int64_t>(std::llround(static_cast<double>(*step) / speed_)) : std::nullopt;
  }

  AnyScheduler schedule_;
  double speed_ = 1;
};

}  // namespace etude::detail
