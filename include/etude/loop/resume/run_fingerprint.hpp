// What a run is, as far as that decides whether it can resume another run's checkpoint.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>

#include "etude/core/detail/data_checksums.hpp"
#include "etude/core/fit_options.hpp"
#include "etude/core/module_view.hpp"
#include "etude/policy/detail/rank_checks.hpp"

namespace etude::detail {

struct RunFingerprint {
  /// Each tensor's type and shape, as the run began.
  Facts model{};
  /// The facts that decide the order and the content of the batches.
  Facts data{};
  /// The settings that a user may change between resumes.
  Facts settings{};
  std::int64_t ranks = 1;
  std::int64_t accum_grad = 1;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(RunFingerprint, model, data, settings, ranks, accum_grad)
};

inline RunFingerprint run_fingerprint(const ModuleView& module, int ranks, const FitOptions& options, Facts data) {
  RunFingerprint run{.data = std::move(data),
                     .settings = {{"grad_clip", concat(options.grad_clip)},
                                  {"grad_clip_type", concat(options.grad_clip_type)},
                                  {"running_average.ema_decay", concat(options.running_average.ema_decay)},
                                  {"running_average.interval", concat(options.running_average.interval)}},
                     .ranks = ranks,
                     .accum_grad = options.accum_grad};
  if (const GradNoise& noise = options.grad_noise; noise.scale > 0) {
    run.settings["grad_noise"] = concat(noise.scale, ", ", noise.interval, ", ", noise.decay);
  }
  if (const RunningAverage& mean = options.running_average; mean.buffers && (mean.ema_decay > 0 || mean.interval > 0)) {
    run.settings["running_average.buffers"] = "true";
  }
  std::int64_t trainable = 0;
  for (const auto& [name, tensor] : module.state_dict()) {
    run.model["'" + name + "'"] = concat(tensor.scalar_type(), tensor.sizes());
    trainable += tensor.requires_grad() ? tensor.numel() : 0;
  }
  run.settings["the number of trainable parameters"] = concat(trainable);
  return run;
}

/// Collective. Throws unless all ranks are about to make the same run.
inline void require_same_run(const Communicator& communicator, const RunFingerprint& run, const FitOptions& o,
                             bool saves) {
  const EarlyStopping& stop = o.early_stopping;
  Facts facts{{"max_epoch", concat(o.max_epoch)},
              {"accum_grad", concat(o.accum_grad)},
              {"max_update", concat(o.max_update)},
              {"validate_interval", concat(o.validate_interval)},
              {"log_interval", concat(o.log_interval)},
              {"max_unreadable", concat(o.max_unreadable)},
              {"max_skipped_in_a_row", concat(o.max_skipped_in_a_row)},
              {"max_skipped_share", concat(o.max_skipped_share)},
              {"max_loss_growth", concat(o.max_loss_growth)},
              {"freeze_batch_norm", concat(o.freeze_batch_norm)},
              {"early_stopping",
               concat(stop.patience, " ", stop.metric, " ", stop.better == Better::lower, " ", stop.min_delta)},
              {"restore_best_weights", concat(o.restore_best_weights)},
              {"ranking", o.ranking ? concat(o.ranking->metric, " ", o.ranking->better == Better::lower) : "unset"},
              {"guard", concat(o.guard.metric, " ", o.guard.better == Better::lower, " ", o.guard.margin)},
              {"the checkpoint policy", saves ? "present" : "absent"}};
  const Facts data = with_one_checksum(run.data, /*without_paths=*/true);  // each machine may have a copy of the audio
  for (const Facts* more : {&run.model, &data, &run.settings}) {
    facts.insert(more->begin(), more->end());
  }
  require_same_on_all_ranks(communicator, facts);
}

}  // namespace etude::detail
