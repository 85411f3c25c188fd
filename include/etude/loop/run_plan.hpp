// What a run says at its start of the settings that it has resolved.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "etude/loop/bind/components.hpp"
#include "etude/loop/datasets.hpp"
#include "etude/loop/update/optimizer_schedules.hpp"

namespace etude::detail {

/// "3 tensors, 96 values: a, b, c".
inline std::string describe_tensors(const NamedTensors& tensors) {
  std::int64_t values = 0;
  for (const auto& [name, tensor] : tensors) {
    values += tensor.numel();
  }
  return concat(tensors.size(), tensors.size() == 1 ? " tensor, " : " tensors, ", values, " values",
                tensors.empty() ? "" : ": ", list_of(names_of(tensors), 3));
}

/// The parameter groups with their rates, what is frozen, and what is trained in evaluation mode.
inline std::vector<Notice> describe_parameters(const ModuleView& module, const OptimizerSchedules& schedules,
                                               const std::vector<double>& base_rates) {
  const NamedTensors parameters = module.parameters();
  std::map<std::string, at::Tensor> trainable;
  NamedTensors frozen;
  for (const auto& entry : parameters) {
    if (entry.second.requires_grad()) {
      trainable.insert(entry);
    } else {
      frozen.push_back(entry);
    }
  }
  std::vector<Notice> notices;
  const std::vector<std::optional<GroupInfo>> groups = schedules.groups();
  for (std::size_t group = 0; group < groups.size(); ++group) {
    std::string text = concat("parameter group ", group, ": lr ", base_rates[group]);
    if (const std::optional<GroupInfo>& info = groups[group]) {
      NamedTensors members;
      for (const std::string& name : info->parameters) {
        if (trainable.contains(name)) {
          members.emplace_back(name, trainable.at(name));
        }
      }
      text += concat(", weight decay ", info->weight_decay, "; ", describe_tensors(members));
    }
    notices.push_back({.message = text});
  }
  if (!frozen.empty()) {
    notices.push_back({.message = "frozen: " + describe_tensors(frozen)});
  }
  std::vector<std::string> evaluating;
  const std::vector<std::string> names = module.module_names();
  const std::vector<bool> training = module.modes();
  for (std::size_t i = 1; i < names.size(); ++i) {
    const std::string& name = names[i];
    const auto first = trainable.lower_bound(name + ".");
    if (!training[i] && !any_matches(evaluating, name) && first != trainable.end() &&
        first->first.starts_with(name + ".")) {
      evaluating.push_back(name);
    }
  }
  if (!evaluating.empty()) {
    notices.push_back(
        {.message = "these parts are trained in evaluation mode, so without dropout and without updating " +
                    std::string("BatchNorm's statistics: ") + list_of(evaluating, 5)});
  }
  return notices;
}

/// The update with which the run will end, as far as the present epoch's length tells.
inline std::optional<std::int64_t> planned_updates(const Progress& progress, const FitOptions& options, int ranks) {
  std::optional<std::int64_t> last = options.max_update > 0 ? std::optional(options.max_update) : std::nullopt;
  if (progress.batches_in_epoch && options.max_epoch < 1000000) {
    const auto updates_in = [&](std::int64_t batches) { return ((batches - 1) / options.accum_grad / ranks) + 1; };
    const std::int64_t by_epochs = progress.updates + updates_in(*progress.batches_in_epoch - progress.batches) +
                                   ((options.max_epoch - progress.epochs - 1) * updates_in(*progress.batches_in_epoch));
    last = std::min(last.value_or(by_epochs), by_epochs);
  }
  return last;
}

/// Collective. Tells the schedulers the run's length.
inline void fit_schedules(const OptimizerSchedules& schedules, const Progress& progress, const FitOptions& options,
                          const Communicator& communicator, DataSharding sharding) {
  std::int64_t updates = planned_updates(progress, options, communicator.size()).value_or(0);
  if (sharding == DataSharding::per_rank) {  // each rank has judged by its own data
    updates = communicator.broadcast_object(updates, Topic::start);
  }
  for (AnyScheduler* scheduler : schedules.schedulers()) {
    if (updates > 0) {
      scheduler->fit_to_run(updates);
    }
  }
}

/// "Net" for "speech::NetImpl".
inline std::string short_class_name(std::string name) {
  name = name.substr(0, name.find('<'));
  name = name.substr(name.rfind(':') + 1);
  return name.ends_with("Impl") && name != "Impl" ? name.substr(0, name.size() - 4) : name;
}

inline RunPlan plan_of(const Components& components, const Datasets& data, const Progress& progress,
                       const FitOptions& options, const std::string& resumed) {
  const int ranks = components.world.size();
  const DataSize own = data.train().data_size();
  RunPlan plan{.model = short_class_name(components.model_name),
               .train = own,
               .device = c10::DeviceTypeName(components.world.device().type(), /*lower_case=*/true),
               .ranks = ranks,
               .policies = components.policy_names,
               .accum_grad = options.accum_grad,
               .max_epoch = options.max_epoch,
               .last_update = planned_updates(progress, options, ranks),
               .resumed = resumed,
               .kernels = components.kernels_name()};
  for (int rank = 1; rank < ranks && data.train_sharding() == DataSharding::per_rank; ++rank) {
    plan.train = plan.train + own;  // each other rank is taken to have as much data
  }
  std::erase(plan.policies, "");
  if (!plan.kernels.empty()) {
    plan.fused_operators = components.fused_operators();
  }
  if (progress.batches_in_epoch) {
    plan.updates_per_epoch = ((*progress.batches_in_epoch - 1) / options.accum_grad / ranks) + 1;
  }
  for (const DataSource& set : data.valid()) {
    plan.valid = plan.valid ? *plan.valid + set.data_size() : set.data_size();
  }
  for (const auto& [name, tensor] : components.module.parameters()) {
    plan.parameters += tensor.numel();
    plan.trainable += tensor.requires_grad() ? tensor.numel() : 0;
  }
  return plan;
}

/// A notice of each schedule's last step. It is a warning if the run goes on well beyond that step, and there is
/// another if the run ends early in the warm-up.
inline std::vector<Notice> describe_schedules(const OptimizerSchedules& schedules, const Progress& progress,
                                              const FitOptions& options, int ranks) {
  std::vector<Notice> notices;
  for (const AnyScheduler* scheduler : schedules.schedulers()) {
    const bool by_updates = scheduler->cadence() == Cadence::update;
    const char* unit = by_updates ? "update " : "epoch ";
    const std::optional<std::int64_t> last = by_updates ? planned_updates(progress, options, ranks) : options.max_epoch;
    if (const std::optional<std::int64_t> peak = scheduler->peak_step(); peak && last && *last < *peak / 2) {
      notices.push_back({.kind = NoticeKind::warning,
                         .message = concat("the warm-up ends at ", unit, *peak, ", and the run at about ", unit, *last,
                                           ", so the rate stays far below its peak: lower warmup_steps")});
    }
    const std::optional<std::int64_t> end = scheduler->last_step();
    if (!end) {
      continue;
    }
    Notice& notice = notices.emplace_back(Notice{.message = concat("the schedule ends at ", unit, *end)});
    if (last) {
      notice.message += concat(", and the run at about ", unit, *last);
    }
    // Batches by length vary in number from epoch to epoch, and several optimizers each count only their own updates.
    if (last && *last - *end > *end / 20 && (!by_updates || schedules.size() == 1)) {
      notice.kind = NoticeKind::warning;
      notice.message += concat(". The rate has then fallen to ", scheduler->rate(1, *end + 1) == 0 ? "0" : "its lowest",
                               ": lengthen the schedule, or shorten the run");
    }
  }
  return notices;
}

}  // namespace etude::detail
