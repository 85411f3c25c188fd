// What a callback sees of the run, and may ask of it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "etude/core/fit_options.hpp"
#include "etude/core/module_view.hpp"
#include "etude/core/report.hpp"
#include "etude/core/step_output.hpp"
#include "etude/core/world.hpp"

namespace etude {
namespace detail {
class RunView;
}

/// How far the run has come, as known without waiting for the device: the last update may be missing.
struct Progress {
  /// Epochs finished.
  std::int64_t epochs = 0;
  /// Batches that all ranks have taken from the present epoch.
  std::int64_t batches = 0;
  /// The batches in the present epoch, where the source knows its size.
  std::optional<std::int64_t> batches_in_epoch{};
  /// Updates applied.
  std::int64_t updates = 0;
  /// Updates skipped.
  std::int64_t skipped_updates = 0;
  /// Utterances in the updates that were applied.
  std::int64_t utterances = 0;
};

/// What became of one update.
struct Update {
  /// False if the update was skipped, which left the model, the optimizer and the schedule as they were.
  bool applied = false;
  /// The weighted mean over the update's batches.
  double loss = 0;
  /// Before clipping.
  double grad_norm = 0;
  /// The default group's learning rate.
  double rate = 0;
  /// The factor by which the loss was multiplied; 1 without a loss scaler.
  double loss_scale = 1;
};

/// The update's gradients by parameter name, as `on_before_optimizer_step(Run&, const Gradients&)` gets them: whole,
/// reduced over the ranks, unscaled, and not yet clipped. The hook may change them in place, alike on every rank.
using Gradients = std::map<std::string, at::Tensor>;

/// The run in progress, as handed to each hook. Only the trainer makes one.
class Run {
 public:
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  virtual ~Run() = default;

  /// The options that `fit` was given.
  virtual const FitOptions& options() const = 0;
  /// This rank and its device.
  virtual const World& world() const = 0;
  /// The module that is being trained.
  virtual ModuleView module() const = 0;

  /// Whether this call to `fit` went on from a checkpoint.
  virtual bool resumed() const = 0;
  /// Whether the resumed checkpoint was earlier than the run's last, or was another run's, so that this run is a new
  /// branch.
  virtual bool branched() const = 0;

  /// The epoch, from 1. It moves on after `on_epoch_end`.
  virtual std::int64_t epoch() const = 0;
  /// The counters, without waiting for the device.
  virtual const Progress& progress() const = 0;
  /// The present epoch's mean loss so far, without waiting for the device.
  virtual double running_loss() const = 0;
  /// The default group's last learning rate, without waiting for the device.
  virtual double rate() const = 0;

  /// The number of updates applied. This waits for the last update's outcome.
  virtual std::int64_t updates() const = 0;
  /// The last update. This waits for its outcome.
  virtual Update last_update() const = 0;
  /// Whether the last update was applied and its number divides by `interval`. This waits only if the pending update's
  /// number would divide.
  virtual bool every(std::int64_t interval) const = 0;
  /// The last validation, if there has been one.
  virtual const std::optional<Report>& validation() const = 0;
  /// Whether the run has validation data.
  virtual bool validates() const = 0;
  /// How many validations there have been.
  virtual std::int64_t validations() const = 0;
  /// The outcome so far; final in `on_fit_end`. This waits for the last update's outcome.
  virtual Summary summary() const = 0;

  // A request to stop or to save on any rank applies to all ranks.

  /// Ends the run before the next update, with the status `early_stopped`.
  virtual void request_stop() = 0;
  /// Saves a checkpoint before the next update. Throws Error if the trainer has no checkpoint policy.
  virtual void request_save() = 0;
  /// Saves and ends the run before the next update, with the status `preempted`. Throws Error if the trainer has no
  /// checkpoint policy.
  virtual void request_preemption() = 0;
  /// Passes a notice to the reporters, which are on rank 0. Ranks that all say the same are heard once.
  virtual void tell(const Notice& notice) = 0;
  /// Passes a value to the reporters, without waiting for the device. The reporters get the value's mean over the calls
  /// on all ranks: in the next training reports, or, from the hooks of a validation or an end, in a report of its own.
  /// Throws Error for an empty name, or a tensor of several elements.
  virtual void log(const std::string& name, const Number& value) = 0;

 private:
  friend class detail::RunView;
  Run() = default;
};

}  // namespace etude
