// The definitions for etude/data/dry_run.hpp.
#pragma once

#include "etude/core/version.hpp"
#include "etude/data/dry_run.hpp"

namespace etude {

ETUDE_INLINE std::string to_string(const DryRun& found) {
  using detail::concat;
  std::string text = concat(std::setprecision(4), found.utterances, " utterances, ", found.hours(), " hours, ",
                            found.batches, " batches of ", found.shapes, " shapes, ", std::setprecision(3),
                            100 * found.padding(), "% padding, ", detail::count_of(found.rejects), " rejected, ",
                            found.unreadable.size(), " unreadable; loaded in ", found.seconds, " s\n");
  for (const auto& [reason, group] : detail::group_by_reason(found.rejects)) {
    text += concat("  ", group.count, " ", reason, ": ", group.listed(), "\n");
  }
  for (const Reject& reject : found.unreadable) {
    text += concat("  ", reject.key, " is unreadable: ", reject.reason, "\n");
  }
  return text;
}

}  // namespace etude
