// How an exported speech model is fed and decoded: the `Description` that was passed to `etude_export.export`.
#pragma once

#include <nlohmann/json.hpp>

#include "etude/config/section.hpp"
#include "etude/exported/exported_module.hpp"
#include "etude/speech/detail/released_recipe.hpp"

namespace etude {

/// The description of a file, whose keys are those of `Description.to_json` in Python. A file of an earlier release
/// gets the description that its family has. The section is empty for a file that describes nothing.
inline Section description_of(const ExportedModuleImpl& module) {
  const nlohmann::json& metadata = module.metadata();
  const bool is_stored = metadata.contains("description");
  const char* key = is_stored ? "description" : "recipe";
  const nlohmann::json values{{key, is_stored ? metadata.at(key) : detail::described_recipe(module)}};
  return Section({values, {{"", module.file_name()}}}).section(key);
}

/// The same for a module holder.
inline Section description_of(const ExportedModule& module) { return description_of(*module); }

}  // namespace etude
