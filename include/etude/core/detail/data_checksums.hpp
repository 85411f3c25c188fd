// How a run's fingerprint holds its data's.
#pragma once

#include <string>
#include <string_view>

#include "etude/core/state.hpp"

namespace etude::detail {

inline constexpr const char* kTrainingLabel = "the training data";
inline constexpr const char* kValidationLabel = "the validation data";

/// The fingerprint of the source with this label, out of the run's.
inline Facts fingerprint_under(const Facts& run, const std::string& label) {
  const std::string prefix = label + "'s ";
  Facts own;
  for (const auto& [key, value] : run) {
    if (key.starts_with(prefix)) {
      own[key.substr(prefix.size())] = value;
    }
  }
  return own;
}

/// Utterances whose keys are the paths of their audio have two checksums: "(checksum A, without paths B)". B has only
/// the files' names, so the audio may move, and A is all that some checkpoints have.
inline constexpr std::string_view kChecksum = "checksum ";
inline constexpr std::string_view kWithoutPaths = ", without paths ";

/// Leaves in each value only B, or only A.
inline Facts with_one_checksum(Facts facts, bool without_paths) {
  for (auto& [name, text] : facts) {
    for (std::size_t at = text.find(kWithoutPaths); at != std::string::npos; at = text.find(kWithoutPaths)) {
      const std::size_t from = without_paths ? text.rfind(' ', at) + 1 : at;
      text.erase(from, (without_paths ? at + kWithoutPaths.size() : text.find(')', at)) - from);
    }
  }
  return facts;
}

}  // namespace etude::detail
