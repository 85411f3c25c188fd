// Notices when a run is held up by its data.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "etude/core/report.hpp"

namespace etude::detail {

/// A warning takes two stalled stretches in a row, so that a loader's start or an epoch's shuffle is not enough.
class DataStallDetector {
 public:
  /// Takes an update's times, and gives the run's one warning.
  std::optional<Notice> observe(const Timing& timing, double seconds) {
    sums_.waited += timing.data;
    sums_.worked += timing.forward + timing.backward + timing.optimizer;
    sums_.seconds += seconds;
    if (++sums_.updates < kUpdates || sums_.seconds < kSeconds || stalled_stretches_ == 2) {
      return std::nullopt;
    }
    // A GPU that works while the host waits has lost nothing.
    const double share = std::min(sums_.waited, sums_.seconds - sums_.worked) / sums_.seconds;
    sums_ = {};
    stalled_stretches_ = share > kShare ? stalled_stretches_ + 1 : 0;
    if (stalled_stretches_ < 2) {
      return std::nullopt;
    }
    return Notice{.kind = NoticeKind::warning,
                  .message = concat("training waits for its data ", std::llround(100 * share), "% of the time: raise ",
                                    "num_workers, compute features ahead, or move the data to a faster disk")};
  }

 private:
  static constexpr int kUpdates = 40;
  static constexpr double kSeconds = 2;
  static constexpr double kShare = 0.2;

  struct Sums {
    double waited = 0;
    double worked = 0;
    double seconds = 0;
    int updates = 0;
  } sums_;
  int stalled_stretches_ = 0;
};

}  // namespace etude::detail
