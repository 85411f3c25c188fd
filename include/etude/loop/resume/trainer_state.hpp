// All that the loop saves in a checkpoint, apart from the state of the model, the optimizer and the policies.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "etude/loop/metrics/meter.hpp"
#include "etude/loop/resume/packing.hpp"
#include "etude/loop/stop_rules.hpp"
#include "etude/loop/update/reference_weight.hpp"

namespace etude::detail {

/// The steps that the run has begun and not yet left behind. A cancelled run is saved among those steps, and must
/// neither repeat nor miss any when it resumes.
struct OpenSteps {
  /// Whether the callbacks have been told of the start of the present epoch, update or validation.
  bool epoch = false;
  bool update = false;
  bool validation = false;
  /// Whether the last update may still be followed by a validation, or by its epoch's end.
  bool after_update = false;
  bool epoch_reported = false;

  void fields(const auto& visit) {
    visit("epoch", epoch);
    visit("update", update);
    visit("validation", validation);
    visit("after_update", after_update);
    visit("epoch_reported", epoch_reported);
  }
};

struct TrainerState {
  Progress progress{};
  /// The most batches that one rank has taken in this epoch.
  std::int64_t max_local_batches = 0;
  /// The first rank that has data in this epoch. That rank's buffers are given to the other ranks.
  int lead_rank = 0;
  double seconds = 0;

  /// Each parameter group's learning rate before scheduling, and in the last update.
  std::vector<double> base_rates{};
  std::vector<double> rates{};
  /// For each of several optimizers, the updates that stepped another optimizer; empty until there has been such an
  /// update.
  std::vector<std::int64_t> idle_updates{};
  ReferenceWeight reference_weight{};

  Update last_update{};
  /// The epoch of the last update, from 1.
  std::int64_t last_epoch = 1;
  std::optional<double> loss_scale{};
  SkipStreak skip_streak{};

  /// The sums since the last training report, and since the epoch began.
  Meter interval{};
  Meter epoch{};
  /// The last epoch's report, and the last validation's.
  std::optional<Report> train{};
  std::optional<Report> valid{};
  std::int64_t validations = 0;
  EarlyStopper early_stopper{};
  BestScore best{};

  /// The stats that have been reported as not finite, and the utterances that could not be read.
  std::set<std::string> warned_stats{};
  std::set<std::string> unreadable{};
  std::int64_t dropped_utterances = 0;
  /// Whether the run began from wholly trained weights; any first validation; and whether the checkpoint policy has
  /// kept the weights of that validation.
  bool pretrained = false;
  std::optional<Metrics> initial_scores{};
  bool initial_weights_kept = false;
  ScaleSearch scale_search{};
  LossTrend loss_trend{};
  /// The untrained tensors that were not finite when the run began.
  std::set<std::string> non_finite_constants{};
  OpenSteps open{};
  /// All the metrics of the validation that `best` is from.
  Metrics best_scores{};
  /// The weights that BestWeights has a copy of.
  std::optional<ModuleWeights> kept{};
  /// The guard that the validations so far have been held to, and how many it has turned down.
  RegressionGuard guard{};
  std::int64_t guard_rejections = 0;

  /// Calls `visit(place, field)`, with each field's place in a checkpoint's state.json as a JSON pointer.
  void for_each_field(const auto& visit) {
    visit("/ledger/progress", progress);
    visit("/turns", max_local_batches);
    visit("/lead_rank", lead_rank);
    visit("/seconds", seconds);
    visit("/base_rates", base_rates);
    visit("/ledger/rates", rates);
    visit("/ledger/passed_over", idle_updates);
    visit("/updater/reference_weight", reference_weight.value);
    visit("/updater/next_reference_weight", reference_weight.next);
    visit("/updater/small_weights", reference_weight.too_small);
    visit("/ledger/last_update", last_update);
    visit("/ledger/last_epoch", last_epoch);
    visit("/ledger/loss_scale", loss_scale);
    visit("/ledger/skipped_in_a_row", skip_streak);
    visit("/ledger/interval", interval);
    visit("/ledger/epoch", epoch);
    visit("/train", train);
    visit("/valid", valid);
    visit("/validations", validations);
    visit("/patience", early_stopper);
    visit("/best", best);
    visit("/ledger/warned", warned_stats);
    visit("/ledger/unreadable", unreadable);
    visit("/dropped_utterances", dropped_utterances);
    visit("/initial/pretrained", pretrained);
    visit("/initial/scores", initial_scores);
    visit("/initial/kept", initial_weights_kept);
    visit("/initial/non_finite", non_finite_constants);
    visit("/ledger/scale_search", scale_search);
    visit("/ledger/loss_trend", loss_trend);
    visit("/open_steps", open);
    visit("/best_scores", best_scores);
    visit("/best_weights", kept);
    visit("/guard/rule", guard);
    visit("/guard/rejections", guard_rejections);
  }
};

// Templates only so that a program that never saves does not compile them.

template <std::same_as<TrainerState> T>
void save_trainer_state(T& state, nlohmann::json& values) {
  state.for_each_field(
      [&](const char* place, auto& field) { values[nlohmann::json::json_pointer(place)] = pack(field); });
}

/// A field that is newer than the checkpoint keeps its value.
template <std::same_as<TrainerState> T>
void load_trainer_state(const nlohmann::json& values, T& state) {
  state.for_each_field([&](const char* place, auto& field) {
    if (const nlohmann::json::json_pointer pointer(place); values.contains(pointer)) {
      unpack(values.at(pointer), field);
    }
  });
}

}  // namespace etude::detail
