// What a run tells its reporters and its caller.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "etude/core/fit_options.hpp"

namespace etude {

/// Means by name: "loss", each of its terms, each stat, and each value from `Run::log`.
using Metrics = std::map<std::string, double>;

/// Seconds spent in each phase. On a GPU, all but `data` are the device's time, not the time to queue its work.
struct Timing {
  /// Waiting for a batch.
  double data = 0;
  /// The model's forward passes.
  double forward = 0;
  /// The backward passes.
  double backward = 0;
  /// The gradient's norm, clipping and the optimizer's step.
  double optimizer = 0;
};

/// Bytes held by LibTorch's CUDA allocator on this rank's device.
struct GpuMemory {
  /// In tensors, now.
  std::int64_t allocated = 0;
  /// The most bytes that have been in tensors.
  std::int64_t peak_allocated = 0;
  /// Taken from the device, now.
  std::int64_t reserved = 0;
  /// The most bytes that have been taken from the device.
  std::int64_t peak_reserved = 0;
};

/// The stretch of work that a Report covers.
enum class Span : std::uint8_t {
  train,  ///< the updates since the last such report
  epoch,  ///< one epoch's updates
  valid,  ///< one validation
};

/// A run's best validation so far, by `FitOptions::ranking`.
struct BestScore {
  /// The metric's name.
  std::string metric = "loss";
  /// Which way the metric improves.
  Better better = Better::lower;
  /// Nothing until a validation has given a finite value.
  std::optional<double> value{};
  /// Whether the last validation has beaten all earlier ones, and the weights that the run was given.
  bool is_new = false;
};

/// The figures for a stretch of training, or for a validation. Skipped updates count only in the times.
struct Report {
  /// The stretch that the report covers.
  Span span = Span::train;
  /// The epoch, from 1; 0 for a validation outside `fit`.
  std::int64_t epoch = 0;
  /// Updates applied since the run began.
  std::int64_t updates = 0;
  /// Updates skipped since the run began.
  std::int64_t skipped_updates = 0;
  /// The weighted means over all ranks.
  Metrics metrics{};
  /// The sum of the batches' weights.
  double weight = 0;
  /// The utterances in the stretch.
  std::int64_t utterances = 0;
  /// The utterances' frames; 0 unless the batches have `frames()`.
  std::int64_t frames = 0;
  /// How long the stretch took.
  double seconds = 0;
  /// The seconds by phase.
  Timing timing{};
  /// The last update's learning rate for each parameter group, the default group first.
  std::vector<double> rates{};
  /// The mean gradient norm, before clipping.
  std::optional<double> grad_norm{};
  /// The last update's loss scale, where the loss is scaled.
  std::optional<double> loss_scale{};
  /// On a GPU, where etude was compiled with the CUDA Toolkit's headers.
  std::optional<GpuMemory> gpu_memory{};
  /// `frames` with the padding; 0 unless the batches have `padded_frames()`.
  std::int64_t padded_frames = 0;
  /// The validation set's name, if it has one.
  std::string name{};
  /// Whether the report has nothing but values from `Run::log`, which no other report would have carried.
  bool only_logged = false;
  /// With a mixture, the hours of speech from each corpus, by its name.
  std::map<std::string, double> hours{};
  /// In a run, for the validation set that has the metric.
  std::optional<BestScore> best{};
};

/// What a Notice is about.
enum class NoticeKind : std::uint8_t {
  info,      ///< nothing is wrong
  warning,   ///< the run goes on, but someone should look
  skipped,   ///< an update was not applied
  rejected,  ///< utterances were left out of a data set
};

/// An event that is told in words.
struct Notice {
  /// How serious the event is.
  NoticeKind kind = NoticeKind::info;
  /// One or more sentences for a person to read.
  std::string message{};
  /// Every utterance concerned; the message names only the first few.
  std::vector<std::string> keys{};
};

/// An utterance that was left out of a data set, and why.
struct Reject {
  /// The utterance's key.
  std::string key{};
  /// Why the utterance was left out.
  std::string reason{};
  /// How many utterances this entry stands for. A Corpus names the first 1,000 for each reason, and the last entry
  /// counts the rest.
  std::int64_t count = 1;
};

/// Why a run ended.
enum class Status : std::uint8_t {
  finished,       ///< the run reached max_epoch or max_update
  early_stopped,  ///< early stopping's patience ran out, or a callback asked
  preempted,      ///< the run was told to save and leave
  cancelled,      ///< a stop was requested through the `std::stop_token`
};

/// Where a set of weights comes from.
enum class WeightsSource : std::uint8_t {
  last,     ///< the run's last update
  best,     ///< the run's best validation
  initial,  ///< the run's start: nothing has beaten these weights
  average,  ///< the checkpoint policy's mean of the best checkpoints
};

/// Describes the weights that `fit` has left in the module. With a running average, `last` and `best` mean that
/// average.
struct ModuleWeights {
  /// Where the weights come from.
  WeightsSource source = WeightsSource::last;
  /// The updates that the run had applied when it took these weights.
  std::int64_t updates = 0;
  /// The weights' validation metrics; empty if no validation has seen these weights.
  Metrics scores{};
};

/// The outcome of `fit`.
struct Summary {
  /// Why the run ended.
  Status status = Status::finished;
  /// Updates that were applied.
  std::int64_t updates = 0;
  /// Updates that were skipped.
  std::int64_t skipped_updates = 0;
  /// Utterances in the updates that were applied, each counted once per epoch.
  std::int64_t utterances = 0;
  /// Whole epochs.
  std::int64_t epochs = 0;
  /// Utterances that the data sources left out.
  std::int64_t rejected_utterances = 0;
  /// The run's time, over all its resumes.
  double seconds = 0;
  /// The last epoch's training figures, as far as that epoch got.
  Report train{};
  /// The last validation.
  std::optional<Report> valid{};
  /// Utterances that ranks had left when an epoch stopped with the shortest rank.
  std::int64_t dropped_utterances = 0;
  /// Different utterances that could not be read.
  std::int64_t unreadable_utterances = 0;
  /// The weights to use, if the checkpoint policy has written any: the winner among the weights that the run was given,
  /// its best checkpoint and its average. It is set after `on_fit_end`.
  std::filesystem::path weights{};
  /// The weights in the module: the last, unless `restore_best_weights` is set.
  ModuleWeights module_weights{};
  /// The validations whose weights the guard has turned down.
  std::int64_t guard_rejections = 0;
};

/// "finished", "early_stopped", "preempted" or "cancelled".
inline std::string to_string(Status status) {
  return std::array{"finished", "early_stopped", "preempted", "cancelled"}.at(static_cast<std::size_t>(status));
}

/// "last", "best", "initial" or "average".
inline std::string to_string(WeightsSource source) {
  return std::array{"last", "best", "initial", "average"}.at(static_cast<std::size_t>(source));
}

/// "train", "epoch" or "valid".
inline std::string to_string(Span span) {
  return std::array{"train", "epoch", "valid"}.at(static_cast<std::size_t>(span));
}

/// "info", "warning", "skipped" or "rejected".
inline std::string to_string(NoticeKind kind) {
  return std::array{"info", "warning", "skipped", "rejected"}.at(static_cast<std::size_t>(kind));
}

/// Writes the status's name.
inline std::ostream& operator<<(std::ostream& out, Status status) { return out << to_string(status); }

}  // namespace etude

#include "etude/core/detail/report_figures.hpp"
