// Whether an export is the one that a run began with.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "asr/exported/checksum.hpp"
#include "asr/exported/toolkits.hpp"
#include "asr/starting_weights.hpp"
#include "etude/checkpoint/inspect.hpp"

namespace asr {

/// The name under which a run of an exported model keeps its state in a checkpoint.
inline constexpr const char* kExportedStateName = "etude-asr-exported";

/// Weights that a later run has set aside have a number, such as ".1", which their run's other files have too.
inline std::string number_of(const std::filesystem::path& dir, const std::filesystem::path& weights) {
  const std::string extension = weights.extension().string();
  return std::filesystem::exists(dir / ("config.yaml" + extension)) ? extension : "";
}

/// Empty if no checkpoint of the weights' run is left.
inline StartingWeights recorded_start(const std::filesystem::path& dir, const std::filesystem::path& weights) {
  if (!number_of(dir, weights).empty() || !etude::has_checkpoint(dir)) {
    return {};
  }
  for (const etude::CheckpointInfo& info : etude::list_checkpoints(dir)) {
    if (info.problem.empty()) {
      std::map<std::string, nlohmann::json> states = etude::read_checkpoint_state(info.path).value().states;
      const nlohmann::json& state = states[kExportedStateName];
      return state.contains("start") ? state.at("start").get<StartingWeights>() : StartingWeights{};
    }
  }
  return {};
}

/// Call it before loading `weights`. `config` is that of the run in `dir`.
inline void require_own_export(const ExportedModel& model, const etude::Config& config,
                               const std::filesystem::path& dir, const std::filesystem::path& weights) {
  const std::string start = recorded_start(dir, weights).exported;
  const std::string problem = !start.empty() && start != checksum_of(etude::ModuleView(model.module))
                                  ? "it has other weights"
                                  : toolkit_of(model)->changed_settings(config, dir, number_of(dir, weights));
  if (!problem.empty()) {
    throw etude::InputError(model.path.string() + " is not the export that the run in " + dir.string() +
                            " began with: " + problem + ". Name the run's own export with --exported-model");
  }
}

}  // namespace asr
