// Which of a run's weights a command takes.
#pragma once

#include <filesystem>

#include "etude/checkpoint/inspect.hpp"
#include "etude/core/error.hpp"

namespace asr {

/// By default the recommended weights. A name is looked for in the model's folder first, unless it begins with "./" or
/// "../".
inline std::filesystem::path chosen_weights(const std::filesystem::path& model_dir,
                                            const std::filesystem::path& given) {
  namespace fs = std::filesystem;
  if (given.empty()) {
    const fs::path latest = model_dir / "model.pt";
    const fs::path recommended = etude::recommended_weights(model_dir);
    if (recommended.empty() && fs::exists(latest)) {
      throw etude::InputError("the run in " + model_dir.string() +
                              " has no sound weights: to use its latest all the same, add --weights model.pt");
    }
    return recommended.empty() ? latest : recommended;
  }
  const bool from_here = *given.begin() == "." || *given.begin() == "..";
  const bool in_folder = !from_here && (fs::exists(model_dir / given) || !fs::exists(given));
  return in_folder ? model_dir / given : given;
}

}  // namespace asr
