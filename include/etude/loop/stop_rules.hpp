// The counts by which a run stops early, or fails: it has stopped improving, has stopped updating, or has diverged.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/fit_options.hpp"
#include "etude/core/report.hpp"

namespace etude::detail {

/// Early stopping: counts the validations since the best score.
struct EarlyStopper {
  /// Starts afresh if the count was kept for another metric.
  void watch(const EarlyStopping& rule) {
    const std::string watched = rule.metric + (rule.better == Better::higher ? ", higher" : ", lower");
    if (metric != watched) {
      *this = {.metric = watched};
    }
  }

  std::string metric{};
  std::optional<double> best{};
  std::int64_t waited = 0;

  /// Whether the patience has run out. A value that is not finite is never an improvement.
  bool observe(const EarlyStopping& rule, const Metrics& metrics) {
    const double value = metric_for("early stopping", metrics, rule.metric);
    const double sign = rule.better == Better::higher ? 1 : -1;
    if (std::isfinite(value) && (!best || sign * (value - *best) > rule.min_delta)) {
      best = value;
      waited = 0;
    } else {
      ++waited;
    }
    return exhausted(rule);
  }

  bool exhausted(const EarlyStopping& rule) const { return rule.patience > 0 && waited >= rule.patience; }

  void fields(const auto& visit) {
    visit("metric", metric);
    visit("best", best);
    visit("waited", waited);
  }
};

/// Counts the updates skipped in a row.
struct SkipStreak {
  std::int64_t length = 0;
  double first_scale = 0;
  bool scale_exhausted = false;

  /// `overflow_scale` is the loss scale of an update that overflowed under a loss scaler.
  void add(std::optional<double> overflow_scale, double min_scale) {
    if (length++ == 0) {
      first_scale = overflow_scale.value_or(0);
    }
    const auto floor = static_cast<float>(min_scale);  // as the device holds it
    scale_exhausted = overflow_scale && *overflow_scale <= floor && first_scale > floor;
  }

  void fields(const auto& visit) {
    visit("length", length);
    visit("first_scale", first_scale);
  }

  /// Throws a diagnosis if the run cannot go on. `last` says why the last update was skipped.
  void enforce(std::int64_t limit, const std::string& last) const {
    if (scale_exhausted) {
      throw Error(concat(length, " updates in a row overflowed while the loss scale fell from ", first_scale,
                         " to its floor, so scaling is not the cause. The last: ", last,
                         ". Check that data and that layer, lower the learning rate, or use bf16"));
    }
    if (length >= limit) {
      throw Error(concat(length, " updates in a row were skipped, which is max_skipped_in_a_row. The last: ", last,
                         ". For a loss that is not finite, check that data; for a gradient alone, check the layers "
                         "from that parameter to the loss, and the learning rate; for lack of memory, lower the batch "
                         "size and raise accum_grad"));
    }
  }
};

/// Counts the skips by which a loss scaler finds its scale: each gradient that overflows at a lower scale than before.
struct ScaleSearch {
  std::int64_t skips = 0;
  std::optional<double> lowest{};

  void add_overflow(double scale) {
    if (!lowest || scale < *lowest) {
      lowest = scale;
      ++skips;
    }
  }

  void fields(const auto& visit) {
    visit("skips", skips);
    visit("lowest", lowest);
  }
};

/// The loss of the run's first update, and those of its last updates.
struct LossTrend {
  static constexpr std::size_t kKept = 10;

  std::optional<double> first{};
  std::vector<double> last{};
  /// The first update's optimizer. Another optimizer has another loss.
  std::int64_t optim_idx = 0;

  void add(double loss) {
    if (last.size() == kKept) {
      last.erase(last.begin());
    }
    last.push_back(loss);
  }

  /// The lower median of the last losses, which a few odd batches do not move.
  double median() const {
    std::vector<double> sorted = last;
    std::ranges::sort(sorted);
    return sorted.at((sorted.size() - 1) / 2);
  }

  bool has_grown(double factor) const {
    return first && last.size() >= 2 && median() > factor * std::max(std::abs(*first), 1.0);
  }

  void fields(const auto& visit) {
    visit("first", first);
    visit("last", last);
    visit("optim_idx", optim_idx);
  }
};

}  // namespace etude::detail
