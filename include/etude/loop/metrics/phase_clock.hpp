// Times the phases of a step without waiting for the device.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <deque>
#include <optional>
#include <utility>

#include "etude/core/detail/stopwatch.hpp"
#include "etude/core/report.hpp"

namespace etude::detail {

/// Names a stretch of the host's time in a profiler's trace, and costs next to nothing without one.
class TraceSpan {
 public:
  explicit TraceSpan(const char* name) {
    if (span_.isActive()) {
      span_.before(name);
    }
  }

 private:
  at::RecordFunction span_{at::RecordScope::USER_SCOPE};
};

/// The host's clock would time only the queuing of a GPU's work, so there the phases are marked by events.
class PhaseClock {
 public:
  using Phase = double Timing::*;

  explicit PhaseClock(at::Device device) : device_(device) {}

  /// Ends the phase under way, if any, and starts `next`, unless that is null.
  void enter(Phase next) {
    span_.reset();
    if (next != nullptr) {
      span_.emplace(name_of(next));
    }
    if (device_.is_cuda()) {
      marks_.push_back({c10::Event(device_.type(), c10::EventFlag::BACKEND_DEFAULT), next});
      marks_.back().event.record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
      return;
    }
    const double seconds = watch_.lap();
    if (const Phase ended = std::exchange(phase_, next); ended != nullptr) {
      timing_.*ended += seconds;
    }
  }

  void add_data_wait(double seconds) { timing_.data += seconds; }

  /// The time of the phases that have ended since the last call.
  Timing take() {
    for (; marks_.size() >= 2 && marks_[1].event.query(); marks_.pop_front()) {
      if (marks_[0].phase != nullptr) {
        timing_.*marks_[0].phase += marks_[0].event.elapsedTime(marks_[1].event) / 1000;
      }
    }
    return std::exchange(timing_, {});
  }

 private:
  struct Mark {
    c10::Event event;
    Phase phase;
  };

  static const char* name_of(Phase phase) {
    if (phase == &Timing::forward) {
      return "etude::forward";
    }
    return phase == &Timing::backward ? "etude::backward" : "etude::optimizer";
  }

  at::Device device_;
  std::optional<TraceSpan> span_;
  Timing timing_;
  Stopwatch watch_;
  Phase phase_ = nullptr;
  std::deque<Mark> marks_;
};

}  // namespace etude::detail
