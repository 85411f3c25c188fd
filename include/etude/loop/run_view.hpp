// The Run that callbacks and checkpoint policies are given.
#pragma once

#include <optional>
#include <string>

#include "etude/loop/control_sync.hpp"
#include "etude/loop/metrics/metrics_aggregator.hpp"

namespace etude::detail {

/// The state of one call to `fit` that no checkpoint holds.
struct CallState {
  Status status = Status::finished;
  /// "resuming from ..."; empty for a fresh start.
  std::string resumed{};
  bool branched = false;
  bool data_changed = false;
  bool validates = false;
  bool saves = false;
  /// Whether the module has been given the weights that TrainerState::kept describes.
  bool restored_best = false;
  std::int64_t rejected_utterances = 0;
  /// The time that TrainerState::seconds does not have yet.
  Stopwatch watch{};
};

class RunView final : public Run {
 public:
  RunView(const FitOptions& options, const World& world, const ModuleView& module, const TrainerState& state,
          const CallState& call, MetricsAggregator& metrics, ControlSync& control, RankZeroLogger& logger)
      : options_(options),
        world_(world),
        module_(module),
        state_(state),
        call_(call),
        metrics_(metrics),
        control_(control),
        logger_(logger) {}

  const FitOptions& options() const override { return options_; }
  const World& world() const override { return world_; }
  ModuleView module() const override { return module_; }
  bool resumed() const override { return !call_.resumed.empty(); }
  bool branched() const override { return call_.branched; }
  std::int64_t epoch() const override { return state_.progress.epochs + 1; }
  const Progress& progress() const override { return state_.progress; }
  double running_loss() const override { return state_.epoch.loss(); }
  double rate() const override { return state_.rates.empty() ? 0 : state_.rates.front(); }
  bool every(std::int64_t interval) const override { return metrics_.every(interval); }
  const std::optional<Report>& validation() const override { return state_.valid; }
  bool validates() const override { return call_.validates; }
  std::int64_t validations() const override { return state_.validations; }

  void request_stop() override { control_.request(ControlSync::kStop); }
  void request_save() override { request_with_save(ControlSync::kSave, "request_save"); }
  void request_preemption() override { request_with_save(ControlSync::kPreempt, "request_preemption"); }
  void tell(const Notice& notice) override { logger_.notify_from_rank(notice); }
  void log(const std::string& name, const Number& value) override { metrics_.log(name, value); }

  std::int64_t updates() const override {
    metrics_.read_pending_step();
    return state_.progress.updates;
  }

  Update last_update() const override {
    metrics_.read_pending_step();
    return state_.last_update;
  }

  Summary summary() const override {
    metrics_.read_pending_step();
    const Progress& progress = state_.progress;
    return {.status = call_.status,
            .updates = progress.updates,
            .skipped_updates = progress.skipped_updates,
            .utterances = progress.utterances,
            .epochs = progress.epochs,
            .rejected_utterances = call_.rejected_utterances,
            .seconds = state_.seconds + call_.watch.seconds(),
            .train = progress.batches == 0 && state_.train ? *state_.train : metrics_.epoch_report(),
            .valid = state_.valid,
            .dropped_utterances = state_.dropped_utterances,
            .unreadable_utterances = std::ssize(state_.unreadable),
            .module_weights = module_weights(),
            .guard_rejections = state_.guard_rejections};
  }

 private:
  ModuleWeights module_weights() const {
    const std::int64_t updates = state_.progress.updates;
    if (call_.restored_best) {
      return state_.kept.value();
    }
    if (state_.valid && state_.valid->updates == updates) {
      return {WeightsSource::last, updates, state_.valid->metrics};
    }
    return updates == 0 ? ModuleWeights{WeightsSource::initial, 0, state_.initial_scores.value_or(Metrics{})}
                        : ModuleWeights{WeightsSource::last, updates};
  }

  void request_with_save(ControlSync::Request request, const std::string& name) {
    if (!call_.saves) {
      throw Error("a callback called " + name + ", but nothing can save: give the trainer a CheckpointPolicy");
    }
    control_.request(request);
  }

  const FitOptions& options_;
  const World& world_;
  const ModuleView& module_;
  const TrainerState& state_;
  const CallState& call_;
  MetricsAggregator& metrics_;
  ControlSync& control_;
  RankZeroLogger& logger_;
};

}  // namespace etude::detail
