// Refuses a FitOptions whose values are out of range.
#pragma once

#include "etude/core/fit_options.hpp"

namespace etude::detail {

inline FitOptions check(const FitOptions& o) {
  require_option(o.max_epoch >= 1, "max_epoch", o.max_epoch, "at least 1");
  require_option(o.accum_grad >= 1, "accum_grad", o.accum_grad, "at least 1");
  require_option(o.grad_clip >= 0, "grad_clip", o.grad_clip, "positive, or 0 for no clipping");
  require_option(o.max_update >= 0, "max_update", o.max_update, "positive, or 0 for no limit");
  require_option(o.grad_clip_type > 0, "grad_clip_type", o.grad_clip_type, "positive or infinite");
  require_option(o.validate_interval >= 0, "validate_interval", o.validate_interval, "0 or more");
  require_option(o.log_interval >= 0, "log_interval", o.log_interval, "0 or more");
  require_option(o.early_stopping.patience >= 0, "early_stopping.patience", o.early_stopping.patience, "0 or more");
  require_option(o.early_stopping.min_delta >= 0, "early_stopping.min_delta", o.early_stopping.min_delta, "0 or more");
  require_option(o.max_skipped_in_a_row >= 1, "max_skipped_in_a_row", o.max_skipped_in_a_row, "at least 1");
  require_option(o.gpu_cache_limit >= 0 && o.gpu_cache_limit <= 1, "gpu_cache_limit", o.gpu_cache_limit, "from 0 to 1");
  const RunningAverage& average = o.running_average;
  require_option(average.ema_decay >= 0 && average.ema_decay < 1, "running_average.ema_decay", average.ema_decay,
                 "at least 0 and below 1");
  require_option(average.interval >= 0, "running_average.interval", average.interval, "0 or more");
  require_option(o.graphs.max_graphs >= 0, "graphs.max_graphs", o.graphs.max_graphs, "0 or more");
  require_option(o.graphs.check_interval >= 0, "graphs.check_interval", o.graphs.check_interval, "0 or more");
  require_option(o.graphs.eager_calls >= 0, "graphs.eager_calls", o.graphs.eager_calls, "0 or more");
  require_option(o.graphs.check_tolerance >= 0, "graphs.check_tolerance", o.graphs.check_tolerance, "0 or more");
  require_option(o.grad_noise.scale >= 0, "grad_noise.scale", o.grad_noise.scale, "0 or more");
  require_option(o.grad_noise.interval >= 1, "grad_noise.interval", o.grad_noise.interval, "at least 1");
  require_option(o.max_unreadable >= 0, "max_unreadable", o.max_unreadable, "0 or more");
  require_option(o.max_skipped_share >= 0 && o.max_skipped_share <= 1, "max_skipped_share", o.max_skipped_share,
                 "from 0 to 1");
  require_option(o.max_loss_growth == 0 || o.max_loss_growth > 1, "max_loss_growth", o.max_loss_growth,
                 "above 1, or 0 for no limit");
  require_option(o.guard.margin >= 0, "guard.margin", o.guard.margin, "0 or more");
  return o;
}

}  // namespace etude::detail
