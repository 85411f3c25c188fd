// The settings of one call to Trainer::fit.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "etude/core/error.hpp"

namespace etude {

/// Which way a metric improves.
enum class Better : std::uint8_t {
  lower,   ///< as a loss does
  higher,  ///< as an accuracy does
};

/// A validation metric to rank weights by. Of equal values, the weights with the lower loss rank first.
struct Criterion {
  /// "loss", or the name of a stat.
  std::string metric = "loss";
  /// Which way the metric improves.
  Better better = Better::lower;
};

/// Turns down weights that are worse than the run's starting weights on a second validation set. Such weights are never
/// the best, recommended or averaged weights. The starting weights are validated first, and compete.
struct RegressionGuard {
  /// A named set's metric, such as "general/wer"; empty turns the guard off.
  std::string metric{};
  /// Which way the metric improves.
  Better better = Better::lower;
  /// By how much the metric may be worse than that of the starting weights, in the metric's own unit.
  double margin = 0;
};

/// Ends a run once a validation metric has stopped improving.
struct EarlyStopping {
  /// Stop after this many validations in a row without improvement; 0 never stops.
  std::int64_t patience = 0;
  /// "loss", or the name of a stat.
  std::string metric = "loss";
  /// Which way the metric improves.
  Better better = Better::lower;
  /// A change of this much or less is no improvement.
  double min_delta = 0;
};

/// A running average of the weights, which validation and the exported files then use, and which `fit` leaves in the
/// module. It is off while both fields are 0.
struct RunningAverage {
  /// Each sample keeps this share of an exponential moving average (EMA); with 0, all samples count alike.
  double ema_decay = 0;
  /// Take a sample after every so many updates; with 0, after each.
  std::int64_t interval = 0;
  /// Average the floating-point buffers too, so that BatchNorm's statistics suit the averaged weights.
  bool buffers = true;
};

/// Gaussian noise on each gradient, before clipping (Neelakantan et al., 2015). At update n, its standard deviation is
/// `scale / (floor(n / interval) + 1) ^ decay`.
struct GradNoise {
  /// 0 adds none.
  double scale = 0;
  /// The noise shrinks after every so many updates.
  std::int64_t interval = 100;
  /// How fast the noise shrinks.
  double decay = 0.55;
};

/// How `graphed` segments are captured.
struct GraphOptions {
  /// The most graphs for each segment. Further shapes run eagerly, as all do with 0.
  std::int64_t max_graphs = 32;
  /// Each graph is checked against an eager run when it is first reused, and then at every so many replays.
  std::int64_t check_interval = 0;
  /// The relative difference that a check allows; infinity turns the checks off.
  double check_tolerance = 0.02;
  /// Each shape runs eagerly so many times before it is captured, so that a rare shape costs no capture.
  std::int64_t eager_calls = 0;
  /// Whether a segment that cannot be captured, or that fails a check, is an error. Without this, and then also if
  /// memory runs out, the run frees its graphs and goes on eagerly, with one notice.
  bool required = true;
};

/// The settings of a run. Intervals and limits count optimizer updates that were applied.
struct FitOptions {
  /// Passes over the training data.
  std::int64_t max_epoch = 100;
  /// Gradient accumulation: the micro-batches per update, on each rank.
  std::int64_t accum_grad = 1;
  /// Gradient clipping: the largest norm; 0 turns it off. Non-finite updates are skipped either way.
  double grad_clip = 10;
  /// Stop after this many updates; 0 sets no limit.
  std::int64_t max_update = 0;
  /// The p of the gradient's p-norm; infinity takes the largest element.
  double grad_clip_type = 2;
  /// Decides the order of batches, augmentation and dropout. The initial weights are the caller's.
  std::uint64_t seed = 0;
  /// Validate this often, as well as at each epoch's end; 0 validates only there.
  std::int64_t validate_interval = 0;
  /// Report this often, as well as at each epoch's end; 0 reports only there.
  std::int64_t log_interval = 50;
  /// Off by default.
  EarlyStopping early_stopping{};
  /// This many skipped updates in a row end the run with an Error.
  std::int64_t max_skipped_in_a_row = 25;
  /// Allow only LibTorch's deterministic kernels; an operation without one throws, and is named.
  bool deterministic = false;
  /// Empty the CUDA allocator's cache after an update that leaves more than `gpu_cache_limit` reserved.
  bool reset_gpu_cache = false;
  /// A share of the device's memory.
  double gpu_cache_limit = 0.875;
  /// An EMA or a mean of the weights; off by default.
  RunningAverage running_average{};
  /// For CUDA graphs.
  GraphOptions graphs{};
  /// Off by default.
  GradNoise grad_noise{};
  /// Go on without the utterances that a loader finds unreadable, up to this many different ones in the run.
  std::int64_t max_unreadable = 0;
  /// Whether the run starts from trained weights, which are then validated first, and compete with the run's own.
  /// Unset, it does if `load_pretrained` has loaded into the module, or the module is an exported or a TorchScript one.
  std::optional<bool> pretrained{};
  /// A run that has skipped more than this share of its updates ends with an Error; 1 allows any share.
  double max_skipped_share = 0.5;
  /// A run from random weights has diverged, and ends with an Error, if its loss ends above this multiple of the first
  /// update's loss, or of 1 if that is more; 0 allows any loss.
  double max_loss_growth = 20;
  /// BatchNorm in a frozen part keeps its statistics, and normalises with them. False goes on updating them.
  bool freeze_batch_norm = true;
  /// Leave the best weights in the module however the run ends, from a copy of the trained parameters and the buffers
  /// in the host's memory. It needs validation data.
  bool restore_best_weights = false;
  /// What makes weights the best. Unset, it is the checkpoint policy's first criterion, or else early stopping's
  /// metric.
  std::optional<Criterion> ranking{};
  /// Off by default.
  RegressionGuard guard{};
  /// Random operators on the CPU draw from a generator of the run's own, which other threads neither see nor disturb.
  /// False seeds the process's default generator instead, for a custom operator that reads that generator itself.
  bool own_generator = true;
};

}  // namespace etude
