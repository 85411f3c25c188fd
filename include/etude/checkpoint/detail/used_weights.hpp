// A checkpoint's weights, as they are exported and loaded.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "etude/checkpoint/detail/reader.hpp"

namespace etude::detail {

/// Each name in the saved model's `state_dict()`, with the name that it is stored under: its first, if it is tied.
inline std::map<std::string, std::string> stored_names(const SavedState& saved) {
  std::map<std::string, std::string> names = saved.values().at("model").at("tied");
  for (const auto& [name, shape] : saved.shapes("model")) {
    names[name] = name;
  }
  return names;
}

/// A weight as validation saw it: its running average, where the run keeps one.
class UsedWeights {
 public:
  explicit UsedWeights(const std::filesystem::path& folder)
      : saved_(folder), names_(stored_names(saved_)), averaged_(saved_.shapes("average")) {}

  const CheckpointReader& checkpoint() const { return saved_; }
  const std::map<std::string, std::string>& names() const { return names_; }

  at::Tensor read(const std::string& name) const {
    const std::string& stored = names_.contains(name) ? names_.at(name) : name;
    return saved_.read(averaged_.contains(stored) ? "average" : "model", stored);
  }

 private:
  CheckpointReader saved_;
  std::map<std::string, std::string> names_;
  std::map<std::string, Shape> averaged_;
};

}  // namespace etude::detail
