// Guards the module during a run: runs the user's hooks, follows their edits, and keeps the ranks' copies equal.
#pragma once

#include <functional>
#include <string>

#include "etude/loop/guard/buffer_sync.hpp"
#include "etude/loop/guard/module_changes.hpp"
#include "etude/loop/guard/module_monitor.hpp"
#include "etude/loop/guard/module_snapshot.hpp"
#include "etude/loop/guard/unused_parameters.hpp"
#include "etude/loop/metrics/rank_zero_logger.hpp"
#include "etude/loop/update/buffer_snapshot.hpp"
#include "etude/loop/update/weight_ema.hpp"

namespace etude::detail {

class ModuleGuard {
 public:
  using Editor = ModuleMonitor::Editor;

  /// `set_num_updates` is the model's, and may be empty.
  ModuleGuard(ModuleView& module, const std::function<void(std::int64_t)>& set_num_updates, Strategy& strategy,
              WeightEma& ema, Run& run, RankZeroLogger& logger)
      : module_(module),
        set_num_updates_(set_num_updates),
        strategy_(strategy),
        ema_(ema),
        run_(run),
        logger_(logger),
        replicas_(module.parameters(), strategy, run.world()),
        monitor_(module, strategy, replicas_, run.world().size()),
        changes_(module, monitor_.weights()),
        unused_(monitor_.weights()),
        buffers_(monitor_.buffers()),
        buffer_sync_(strategy.traits().share_buffers_each_update ? monitor_.buffers() : NamedTensors{}, run.world()) {
    ema_.follow_buffers(monitor_.buffers());
  }

  BufferSnapshot& buffers() { return buffers_; }
  ReplicaChecker& replicas() { return replicas_; }

  /// Call after the user's code has run. Gives the name of a weight that the code has edited, or an empty string.
  std::string check(Editor editor) {
    std::string edited = monitor_.check(editor);
    if (monitor_.take_buffer_change()) {
      buffers_.follow(monitor_.buffers());
      ema_.follow_buffers(monitor_.buffers());
    }
    return edited;
  }

  /// Call after the trainer or the strategy has changed the weights.
  void accept() { monitor_.accept(); }

  /// Calls a hook, and gives the result of `check`.
  std::string call(const Hook<Run&>& hook) {
    hook(run_);
    return hook.empty() ? "" : check(Editor::callback);
  }

  /// Repeats a hook that ran before the checkpoint was saved, and undoes its edits, which the checkpoint has already.
  void repeat(const Hook<Run&>& hook) {
    if (hook.empty()) {
      return;
    }
    const ModuleSnapshot saved(monitor_.weights(), monitor_.buffers(), !strategy_.traits().weights_move);
    const std::vector<bool> modes = module_.modes();
    if (!call(hook).empty()) {
      saved.restore_values(monitor_.weights());
    }
    saved.restore_values(monitor_.buffers());
    if (changes_.loaded()) {
      saved.restore_freezing(monitor_.weights());
      module_.set_modes(modes);
    }
    accept();
  }

  /// The count is exact, so a model that has `set_num_updates` waits for the last step.
  void tell_model_of_updates() {
    if (set_num_updates_) {
      set_num_updates_(run_.updates());
      check(Editor::callback);
    }
  }

  void begin_fit(const Hook<Run&>& hook) {
    if (const std::string edited = call(hook); run_.resumed() && !edited.empty()) {
      run_.tell(
          {.kind = NoticeKind::warning,
           .message = concat("a callback's on_fit_begin has edited '", edited, "' after the checkpoint was loaded, ",
                             "so this run differs from one that was never stopped: if that edit is meant only for ",
                             "a fresh start, leave it out when run.resumed()")});
    }
  }

  /// Call after `begin_fit`. A resumed run gets back the freezing and the modes that it had set on its way.
  void restore_freezing_and_modes() { logger_.notify_all(changes_.begin()); }

  void begin_epoch(const Hook<Run&>& hook) {
    unused_.begin_epoch();
    call(hook);
  }

  /// `again` is for an update that a cancelled run had begun.
  void begin_update(const Hooks& hooks, bool again) {
    tell_model_of_updates();
    if (again) {
      repeat(hooks.on_update_resume);
    } else {
      call(hooks.on_update_begin);
    }
    changes_.require_ties();
  }

  /// Notes which parameters have a gradient in this update.
  void observe_gradients(std::int64_t update, bool skipped_layers) {
    unused_.observe(strategy_.gradients(), skipped_layers);
    if (update == UnusedParameters::kFirstUpdates) {
      warn_of_unused();
    }
  }

  void warn_of_unused() {
    if (const std::optional<Notice> warning = unused_.review()) {
      logger_.notify(*warning);
    }
  }

  /// Collective. Call after the model has run on each rank's own batches.
  void share_buffers(int lead_rank) { buffer_sync_.broadcast(monitor_.buffers(), lead_rank); }

  /// Collective. Makes the ranks' modules equal, and checks that the weights agree.
  void synchronize(int lead_rank) {
    strategy_.synchronize(lead_rank);
    accept();
    replicas_.all_gather_weights();
    ema_.broadcast_buffers(lead_rank, run_.world());
  }

  /// Collective. Call after a resume or the EMA has changed the strategy's parameters.
  void all_gather_weights() {
    Communicator(run_.world()).barrier(Topic::weights);  // a rank that has failed tells the other ranks here
    strategy_.all_gather_weights();
    accept();
  }

  /// Adds the guard's entries to a checkpoint's values.
  void save(nlohmann::json& values) {
    values["module_changes"] = changes_.save();
    values["unused_parameters"] = unused_.save();
  }

  void load(const nlohmann::json& values) {
    changes_.load(values.value("module_changes", nlohmann::json::object()));
    unused_.load(values.value("unused_parameters", nlohmann::json::object()));
  }

 private:
  ModuleView& module_;
  const std::function<void(std::int64_t)>& set_num_updates_;
  Strategy& strategy_;
  WeightEma& ema_;
  Run& run_;
  RankZeroLogger& logger_;
  ReplicaChecker replicas_;
  ModuleMonitor monitor_;
  ModuleChanges changes_;
  UnusedParameters unused_;
  BufferSnapshot buffers_;
  BufferSync buffer_sync_;
};

}  // namespace etude::detail
