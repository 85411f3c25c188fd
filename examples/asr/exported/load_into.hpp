// Loads weights into an exported model whose runs may leave its base tensors out of their files.
#pragma once

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <utility>

#include "asr/exported/checksum.hpp"
#include "asr/exported/model.hpp"
#include "etude/checkpoint/pretrained.hpp"
#include "etude/formats/weights_file.hpp"

namespace asr {

/// A base tensor that a file lacks keeps the export's values, and does not count as missing.
inline etude::LoadReport load_into(const ExportedModel& model, etude::PretrainedOptions options) {
  if (!model.base_tensors.empty() && std::filesystem::is_regular_file(options.path)) {
    const auto shapes = etude::WeightsFile(options.path).shapes();
    if (std::ranges::none_of(model.base_tensors, [&](const std::string& name) { return shapes.contains(name); }) &&
        options.scope_map.empty() && options.dst.empty()) {
      std::ranges::copy(model.base_tensors, std::back_inserter(options.excludes));
    }
  }
  return etude::load_pretrained(model.module, options);
}

/// For an `init_param`. A change to a base tensor is refused, since the run's files would lose that change.
inline etude::LoadReport load_start_into(const ExportedModel& model, const etude::PretrainedOptions& options) {
  etude::NamedTensors base = etude::ModuleView(model.module).state_dict();
  std::erase_if(base, [&](const auto& entry) { return std::ranges::count(model.base_tensors, entry.first) == 0; });
  const std::string before = checksum_of(base);
  etude::LoadReport report = load_into(model, options);
  if (checksum_of(base) != before) {
    throw etude::InputError(report.path + " changes frozen weights, which this model's runs do not save: export the " +
                            "model again with that init_param");
  }
  return report;
}

}  // namespace asr
