// The two checksums of a list of utterances whose keys are the paths of their audio.
#pragma once

#include <string>
#include <string_view>

#include "etude/core/state.hpp"

namespace etude::detail {

/// A fingerprint gives them as "(checksum A, without paths B)". B has only the files' names, so the audio may move, and
/// A is all that some checkpoints have.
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
